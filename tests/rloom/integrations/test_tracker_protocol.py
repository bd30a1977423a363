import csv
import io

from rloom.integrations.tracker_protocol import Table


def test_a_csv_cell_that_a_spreadsheet_would_run_stays_text_and_a_number_stays_a_number():
    formulas = ["=1+1", "+1", "-A1", "@SUM(A1)", " =1+1", "\n=1+1", "\tx"]
    plain = ["a = 1", 'a;=1+1,"b"', "", -0.5]
    text = Table(["=name"], [[cell] for cell in (*formulas, *plain)]).as_csv()
    cells = [cell for [cell] in csv.reader(io.StringIO(text, newline=""), quoting=csv.QUOTE_NONNUMERIC)]
    assert cells == ["'=name", *(f"'{formula}" for formula in formulas), *plain]
