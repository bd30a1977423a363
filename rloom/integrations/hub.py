"""The Hugging Face Hub. The token is the client's own, from HF_TOKEN or `hf auth login`, and never passes here."""

import logging
import re
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from rloom.config.outputs import is_hub_id
from rloom.config.schema import TrainingConfig
from rloom.errors import UserError
from rloom.storage import cause

log = logging.getLogger("rloom.integrations")
Value = TypeVar("Value")

PATIENCE = 60.0  # seconds for a check; the client itself would wait for ever
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
# Left over from an earlier model, any of these would be loaded with the new one, or in its place.
_MODEL_FILE = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter_|generation_)?config\.json|reward_model\.json|chat_template\.jinja"
)


def check_credentials() -> None:
    """Check that there is a Hub token that may write. This creates nothing, so it may come before the other checks."""
    if get_token() is None:
        raise UserError(f"`push_to_hub` needs a token for the Hugging Face Hub, and there is none. {_LOG_IN}")
    account = _checked(HfApi().whoami, "The Hub does not accept your token.")
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError(f"`push_to_hub`: your token for the Hub may only read. {_LOG_IN}")


def claim_repository(config: TrainingConfig, is_new: bool) -> str:
    """Check that the run's repository can be written, and return its full name.

    It is created if need be, which is the only proof that it can be.
    """
    name = config.hub_model_id or str(config.output_dir).rstrip("/").rpartition("/")[2]
    if not is_hub_id(name):
        raise UserError(f"`{name}`, the name of the run's folder, will not do on the Hub. Set `hub_model_id`.")
    api = HfApi()

    def claim() -> str:
        repository = name if "/" in name else f"{api.whoami()['name']}/{name}"
        api.create_repo(repository, private=config.hub_private_repo is not False, exist_ok=True)
        api.auth_check(repository, write=True)
        return repository

    repository = _checked(claim, f"Your token may not write to {name}. Check `hub_model_id`.")
    info = _checked(lambda: api.model_info(repository), f"Your token may not read {name}.")
    if config.hub_private_repo and not info.private:
        raise UserError(
            f"`hub_private_repo` is true, but {repository} exists and is public. Set another `hub_model_id`."
        )
    if is_new and any(_MODEL_FILE.fullmatch(file.rfilename) for file in info.siblings or ()):
        log.warning("%s holds a model already. This run's will replace it, and its history will keep it.", repository)
    log.info("The model will be uploaded to %s, which is %s.", repository, "private" if info.private else "public")
    return repository


def upload(folder: Path, repository: str, message: str) -> str:
    """Upload the files directly in `folder`, and return the commit's link.

    It is one commit, so that the repository never holds half a model.
    """
    api = HfApi()
    files = {file.name: file for file in sorted(folder.iterdir()) if file.is_file() and not file.name.startswith(".")}
    present = [file.rfilename for file in api.model_info(repository).siblings or ()]
    removals = [CommitOperationDelete(name) for name in present if _MODEL_FILE.fullmatch(name) and name not in files]
    additions = [CommitOperationAdd(name, file) for name, file in files.items()]
    return api.create_commit(repository, [*removals, *additions], commit_message=message).commit_url


def _checked(request: Callable[[], Value], refusal: str) -> Value:
    """Make a request to the Hub with a timeout, and turn its failure into a `UserError`."""
    answer: Future[Value] = Future()

    def ask() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=ask, daemon=True).start()
    try:
        return answer.result(PATIENCE)
    except Exception as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise UserError(f"`push_to_hub`: {refusal} {_LOG_IN}") from None
        reason = cause(error) if answer.done() else f"no answer within {PATIENCE:g} s"
        raise UserError(
            f"`push_to_hub`: cannot use the Hub: {reason}.\n"
            "To train first, leave the key out, and add it to the same command once the run has finished."
        ) from None
