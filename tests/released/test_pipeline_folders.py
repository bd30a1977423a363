from jobs import pipeline
from tests.released import cases
from tests.released.observing import stages_in


def test_stages_get_the_folder_names_and_the_rows_that_the_release_gave_them(tmp_path):
    result = pipeline.run(cases.located(cases.PIPELINE, cases.lay_out(tmp_path)))
    assert stages_in(result) == cases.stored("pipeline.json")
