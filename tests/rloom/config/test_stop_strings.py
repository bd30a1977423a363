import pytest
import yaml

from rloom.config.loading import dump_config, load_config
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError
from tests.rloom.config.test_config import LEAST, from_flags


@pytest.mark.parametrize(
    ("values", "strings"),
    [
        ("'</answer>' '[END]'", ["</answer>", "[END]"]),
        ("'[END]'", ["[END]"]),
        ("'{x}' null 007 ' '", ["{x}", "null", "007", " "]),
        ("'\n\n'", ["\n\n"]),
        (r"""'["\n\nQ:", "---", "[]"]'""", ["\n\nQ:", "---", "[]"]),
        ("'[]'", []),
        ("", []),
    ],
)
def test_flags_give_the_strings_as_they_are_and_the_saved_config_keeps_them(values, strings, caplog):
    config = from_flags(f"--stop_strings {values}", LEAST, {"stop_strings": "other"})
    assert config.stop_strings == load_config(RlooConfig, yaml.safe_load(dump_config(config))).stop_strings == strings
    assert not caplog.text


def test_a_backslash_and_an_n_stay_so_with_a_warning(caplog):
    assert from_flags(r"--stop_strings '\nQ:'", LEAST).stop_strings == ["\\nQ:"]
    assert r"""For a newline, write `--stop_strings '["\n"]'`""" in caplog.text


@pytest.mark.parametrize(("value", "message"), [("a ''", "An empty string"), ("\udcff", "utf-8")])
def test_what_is_no_text_to_look_for_is_refused(value, message):
    with pytest.raises(UserError, match=f"`stop_strings` is .*{message}"):
        from_flags(f"--stop_strings {value}", LEAST)
