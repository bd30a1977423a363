from pkgutil import resolve_name

import pytest

from jobs.commands import COMMANDS, REPORTS
from rloom.errors import UserError
from rloom.report.pages import page_of
from rloom.report.run import Run
from rloom.runs.folder import TRAINING_RECORD, RunFolder
from tests import run_folders


@pytest.mark.parametrize("name", COMMANDS)
def test_each_entry_names_a_job_and_a_report_that_exist(name):
    assert callable(resolve_name(COMMANDS[name].job))
    assert callable(resolve_name(COMMANDS[name].report.sections))


def test_a_run_of_an_unknown_command_is_not_reported_as_one_with_like_settings(tmp_path):
    folder = run_folders.write(tmp_path, {"optim": "sgd"})
    RunFolder(folder).write_json(TRAINING_RECORD, {"identity": {"command": "kto"}})
    with pytest.raises(UserError, match="from `rloom kto`, which this version does not have"):
        page_of(Run(folder), REPORTS)
