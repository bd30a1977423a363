"""`gsm8k_reward` and `math_reward`, on replies written for these tests."""

import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rloom.errors import UserError
from rloom.rewards import math as math_module
from rloom.rewards.functions import RewardFunctions, TrainerState
from rloom.rewards.gsm8k import gsm8k_reward
from rloom.rewards.math import math_reward
from rloom.rewards.math_process import MathProcess
from tests import tiny

both = pytest.mark.parametrize("checker", [gsm8k_reward, math_reward])

# A reply, its answer, and the stray numbers that must earn it nothing.
ANSWERED = [
    ("#### 42\n" + "Then 7 more came. " * 25, 42, [7]),
    ("7 * 6 = <<7*6=42>>42 #### 42", 42, [7, 6]),
    ("#### 421", 421, [42]),
    ("#### 4.2", 4.2, [4, 2]),
    ("#### 42. That is all.", 42, []),
    ("#### 1. Rows\nThere are 7.\n#### 2. Seats\nThat makes 42 seats.", 42, [1, 2, 7]),
    ("#### Step 1: rows\n7 * 6 = 42\n#### Step 2: done", 42, [1, 2]),
    ("#### 2.1 Seats\nThere are 42.", 42, [2.1]),
    ("#### Answer\n42\n\nIt took 3 steps.", 42, [3]),
    ("1. Count 7 rows.\n2. That makes 42.\n3. Done.", 42, [3]),
    ("**Final Answer:**\n\n**42** seats in 7 rows", 42, [7]),
    ("The final answer is:\n\\[\n42\n\\]\nI used 2 steps.", 42, [2]),
    (r"First \boxed{7} rows, and then we multiply to get \boxed{42} after 3 days", 42, [7, 3]),
    (r"\boxed{42}. If there were 8 rows, the answer would be 48.", 42, [48]),
    (r"\boxed{36}. Wait, I missed a row. The answer is 42.", 42, [36]),
    ("\\boxed{42}\n\\boxed{42}", 42, []),
    (r"Put it in \boxed{}. It is 42.", 42, []),
    ("<answer>\n42\n</answer> of 50", 42, [50]),
    ("The answer is 42.\n\nQ: What is 2 + 3?\nA: The answer is 5.", 42, [5]),
    ("A: There are 7 rows. Each has 6 seats. That makes 42.", 42, [7]),
    ("Answer: 42\nEach of the 7 rows has 6.", 42, [6, 7]),
    ("Answer: Let us see. With 7 rows there are 42.", 42, [7]),
    ("## Step 3: Calculate the final answer\n3 + 4 = 7. 7 * 6 = 42.\nThe answer is 42.", 42, [7]),
    ("Here is the step-by-step answer:\n\n**1. Rows**\nThere are 7.\n\n**2. Seats**\nThere are 42.", 42, [1, 2]),
    ("#### 1\ufe0f\u20e3 Rows\n7\n#### 2\ufe0f\u20e3 Seats\nThere are 42.", 42, [1, 2]),
    ("#### 10% discount\nThat is 4.\n#### Total\nThe answer is 42.", 42, [10]),
    ("#### 42 seats\n\nHuman: What is 2 + 3?\n\nAssistant: Well,\n#### 5", 42, [5]),
    ("The answer is 42.\nWith 8 rows, the answer would be 48.", 42, [48]),
    ("If the answer is 36, then a row is missing. So there are 42.", 42, [36]),
    ("The answer is 36. No wait, it is 42.", 42, [36]),
    (r"\boxed{36} is wrong. It is 42.", 42, [36]),
    (r"I must write \boxed{answer}. The answer is 42.", 42, []),
    ("There are 42. Let me know if I should explain step 2.", 42, [2]),
    ("So he needs $42 more to buy the $100 seat.", 42, [100]),
    ("She has 42 seats left after giving away 8.", 42, [8]),
    ("The 3 workers need to fold 42 shirts.", 42, [3]),
    (r"\boxed{\textbf{(C) }42}", 42, []),
    (r"\boxed{42 seats}", 42, []),
    (r"\boxed{42m}", 42, []),
    (r"\boxed{42.\overline{6}}", "128/3", [42, 6]),
    ("There are 42. I hope the answer is helpful.", 42, []),
    ("The answer is 7 * 6 = 42.", 42, [7, 6]),
    ("The answer is 7 rows x 6 seats = 42 seats.", 42, [7, 6]),
    (r"The answer is $(3 + 4) \times 6 = 42$.", 42, [3, 6]),
    ("The answer is 42 because 50 - 8 leaves 2 more than 40.", 42, [2, 40]),
    ("The answer is 42 (7 rows of 6).", 42, [6, 7]),
    ("The answer is x = 42, where y = 3.", 42, [3]),
    (r"\boxed{7 \times 6}", 42, [7, 6]),
    (r"\boxed{2^{10}}", 1024, [2, 10]),
    ("The answer is not 36. It is 42, not 48.", 42, [36, 48]),
    ("She has 42 seats after 3 days.", 42, [3]),
    ("She needs 84 / 2 = 42 minutes to fold 84 shirts.", 42, [84]),
    ("There are 7 * 8 = 56 seats, so 42 stay empty.", 42, [56]),
    ("She sells 7 seats for $42.", 42, [7]),
    ("There are **42** seats, so 8 people stand.", 42, [8]),
    ("There are 42 seats (7 rows of 6).", 42, [6]),
    ("There are 42 seats. Check: 42 / 7 = 6.", 42, [6]),
    ("The answer is twelve.", 12, []),
    ("The answer is 120 minutes, or 2 hours.", 120, [2]),
    ("It costs $1234.00.", "#### 1,234", [1, 234]),
    (r"\boxed{42,\!000}", 42000, [42, 0]),
    (r"\boxed{\$42{,}000.50}", 42000.5, [42]),
    (r"\boxed{42\,000}", 42000, [42]),
    ("It is 1,20,000 rupees.", 120000, [0]),
    ("The answer is €1.5 million.", 1500000, [1.5]),
    (r"\boxed{42 \text{ cm}^2}", 42, [2]),
    ("42 cm^2", 42, [2]),
    (r"\boxed{\text{The answer is } 42}", 42, []),
    (r"\boxed{1.5 \text{ million people}}", 1500000, [1.5]),
    (r"\boxed{12\frac{1}{2}\%}", 0.125, [12]),
    ('{"answer": 42, "steps": 3}', 42, [3]),
    ("The answer is 7 times 6, or 42.", 42, [6, 7]),
    ("The area is 42 m².", 42, [2]),
    ("The answer is 42 km/h for 2 hours.", 42, [2]),
    (r"\boxed{42^\circ}", 42, []),
    (r"\boxed{\textbf{42}}", 42, []),
    ("There are 42 tonnes of CO2.", 42, [2]),
    (r"\boxed{25\%}", 25, [2500]),
    ("The answer is 25 percent.", 0.25, ["0.25%"]),
    ("The answer is 0.25", "25%", ["2.5%"]),
    (r"\boxed{\frac{3}{4}}", 0.75, [3, 4]),
    (r"\boxed{-\dfrac34}", "-3/4", [0.75, -3]),
    (r"\boxed{2\frac{1}{2}}", 2.5, [1, 2]),
    ("The answer is 2 1/2 cups.", 2.5, [2]),
    ("It takes 2½ cups.", 2.5, [2]),
    ("It is 3/4 of the cake.", r"\frac{3}{4}", [4]),
    ("#### 0.333333", "1/3", [0.33]),
    ("#### 1/1000001", "1/1000001", ["1/1000002"]),
    ("#### -5", "#### -5", [5]),
    ("The answer is \N{MINUS SIGN}$5, not 6", -5, [5, 6]),
    ("It ends at negative 5 degrees.", -5, [5]),
    ("It is a 5-day trip.", 5, [-5]),
    ("They won 9-5", 5, [-5]),
    ("Answer:\n- 42", 42, [-42]),
    ("#### 42", 42.0, [420]),
    ("#### 0", 0, [1]),
    ("#### 007", np.int64(7), []),
    ("#### 0.3", 0.1 + 0.2, []),
    ("#### 1,000,000,000,000,000,000,000", 1e21, [21, 1, 10**21 + 1]),
    (r"\boxed{1.5 \times 10^{-7}}", 1.5e-7, [2.5e-7, 7, 0]),
    ("#### 42", Decimal("42.00"), []),
    ("#### 42", ["41", "42"], [["41", "43"]]),
    ("#### 42", '["42", "41"]', ['["41"]']),
    ("#### 42", [{"role": "assistant", "content": "7 * 6\n#### 42"}], []),
    ("<think>The answer is \\boxed{36}. No.</think>\nThere are 42.", 42, [36]),
    ("So the answer is 36? No.\n</think>\n\nThere are 42.", 42, [36]),
    ("[THINK]The answer is 36.[/THINK]42", 42, [36]),
    ("<|channel|>analysis<|message|>#### 36<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>", 42, [36]),
    ("analysisThe answer is 36.assistantfinal42", 42, [36]),
]
UNANSWERED = [
    "",
    "no idea",
    "The answer is 42 or 36.",
    "The answer is either 36 or maybe 42.",
    "The answer is 42. Or perhaps 36.",
    "It could be 36 seats or 42 seats.",
    "It is between 36 and 42.",
    "It may be 30, 36, 42",
    "#### 36 42",
    "The answer is 36-42.",
    r"\boxed{36, 42}",
    r"$\boxed{42}$ or $\boxed{36}$",
    r"\boxed{42 \text{ or } \frac{72}{2}}",
    "The answer is $42$ or $36$.",
    "The answer is not 42.",
    "It is more than 42.",
    r"\boxed{42\pi}",
    r"\boxed{\sqrt{42}}",
    r"\boxed{36x + 42}",
    r"\boxed{\frac{42}{k}}",
    r"\boxed{42^{k}}",
    r"\boxed{e^{42}}",
    r"\boxed{42 - k}",
    r"\boxed{42 \text{ hours } 36 \text{ minutes}}",
    "The answer is sqrt(42).",
    "#### 42, maybe 36",
    "The answer is 36:42.",
    r"With 36 so far, \boxed{42",
    "So it is 36 + 42 =",
    "#### 42. Result\nLet me think.",
    "<think>The answer is \\boxed{42}.",
    "<think>#### 42</think>",
    "<|channel|>analysis<|message|>The answer is 42.",
    "analysisThe answer is 42.",
]


@both
@pytest.mark.parametrize(("reply", "right", "wrong"), ANSWERED)
def test_the_final_answer_is_right_and_no_stray_number_is(checker, reply, right, wrong):
    golds = [right, *wrong]
    for completion in (reply, [{"role": "assistant", "content": reply}]):
        assert checker([completion] * len(golds), answer=golds) == [1] + [0] * len(wrong)


@both
@pytest.mark.parametrize("reply", UNANSWERED)
def test_a_reply_without_one_final_answer_is_wrong(checker, reply):
    assert checker([reply] * 3, answer=[42, 36, 0]) == [0, 0, 0]


@both
@pytest.mark.parametrize("gold", [None, "", " ", float("nan"), [], [None], "Nobody knows what it comes to."])
def test_without_a_gold_answer_there_is_no_opinion(checker, gold):
    assert checker(["#### 1"], answer=[gold]) == [None]


@pytest.mark.parametrize("gold", ["unknown", True, r"\frac{\sqrt{3}}{2}", "x + 2", "(1, 2)", r"2\pi", r"[2, \infty)"])
def test_gsm8k_takes_no_digit_of_a_gold_that_is_no_number(gold):
    assert gsm8k_reward(["#### 2"], [gold]) == [None]


@pytest.mark.parametrize("name", ["gsm8k:gsm8k_reward", "math:math_reward"])
@pytest.mark.parametrize("container", [dict, json.dumps, str, lambda gold: [gold]])
def test_a_gold_that_is_a_mapping_is_refused_with_the_fix(name, container):
    group = tiny.text_group("?", ["3"], answer=container({"target": "8", "grader": "rule_v3"}))
    functions = RewardFunctions([f"rloom.rewards.{name}"], {"answer": True}, 10, {})
    with pytest.raises(UserError, match=r"rows 0.*target, grader.*`columns: \{answer: reward_model.ground_truth\}`"):
        functions.call([0], [group], TrainerState(0, 1, 0))


PIECES = [*"0123456789 .,-+*/^(){}$%=\n:xe", r"\frac", r"\boxed{", "#### ", "answer is ", " or ", "**", "½", "²", "٣"]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_any_text_is_read_and_is_right_for_one_whole_number_at_most(reply):
    assert sum(gsm8k_reward([reply] * 19, list(range(-9, 10)))) <= 1


@pytest.mark.parametrize(
    "piece",
    ["1", "1,", "(", "(1", "9^", "1e999", r"\boxed{", r"\boxed{1} ", "#", "#### 1\n", "<answer>", " ", "<think>"],
)
def test_a_degenerate_reply_takes_little_time(piece):
    started = time.process_time()
    assert gsm8k_reward([piece * 20000, "The answer is " + piece * 20000 + "5"], [77, 77]) == [0, 0]
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        (r"So \boxed{\frac{1}{\sqrt{2}}}.", r"\frac{\sqrt{2}}{2}", r"\sqrt{2}"),
        (r"\boxed{1.414214}", r"$\sqrt{2}$", r"\sqrt{3}"),
        (r"\boxed{\sqrt{16}}", 4, 16),
        (r"\boxed{5!}", 120, 5),
        ("The answer is $(x+1)^2$, for any $x$.", "x^2 + 2x + 1", "x"),
        ("The answer is (x+1)^2.", "x^2 + 2x + 1", "2"),
        (r"After 3 steps, the area is \(4\pi\).", r"4\pi", "4"),
        ("Thus\n\\[\n2\\sqrt{3}\n\\]", r"\sqrt{12}", "3"),
        ("The roots are $x = 3$ and $x = -1$.", "-1, 3", "-1"),
        (r"\boxed{3} and \boxed{-1}", r"\{-1, 3\}", "3"),
        (r"\boxed{(1, 2)}", "(1,2)", "(2,1)"),
        (r"\boxed{[2, \infty)}", r"[2,\infty)", r"(2,\infty)"),
        (r"\boxed{y = 2x + 1}", "y = 1 + 2x", "y = 2x"),
        (r"\boxed{2 + 4k}", "4k+2", "4002"),
        (r"\boxed{4002}", "4002", "4k+2"),
        (r"\boxed{3}", "3", "3ab"),
        (r"\boxed{\frac{mgh}{4}}", r"\frac{mgh}{4}", "4"),
        (r"\boxed{1 + 4pqr}", "4pqr+1", "4"),
        (r"\boxed{(15, 105)}", "(15,105)", "15105"),
        (r"\boxed{x \ge 2}", r"[2,\infty)", r"(2,\infty)"),
        (r"\boxed{2\sqrt{5}}", r"2\sqrt{5}\text{ cm}^2", "2"),
        (r"\boxed{3 + 2i}", "2i + 3", "5"),
        (r"\boxed{\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}}", r"\begin{pmatrix} 1 \\ \frac12 \end{pmatrix}", "1"),
        ("Of the 4, one fits. The answer is B.", "B", "C"),
        (r"\boxed{\text{Marta}}", "Marta", "Ines"),
        ("#### x^2", r"Expand $x \cdot x$, which gives $\boxed{x^2}$ in 1 step.", "2"),
    ],
)
def test_math_compares_expressions(reply, right, wrong):
    assert math_reward([reply] * 2, [right, wrong]) == [1, 0]


def test_math_reads_solution_where_there_is_no_answer():
    assert math_reward(["4", "4"], solution=[r"It is $\boxed{4}$.", "5"]) == [1, 0]
    assert math_reward(["4", "4"], answer=[None, "5"], solution=["4", "4"]) == [1, 0]


def test_math_is_refused_at_the_start_without_a_gold_column_or_its_extra(monkeypatch):
    with pytest.raises(UserError, match="`answer` or `solution`"):
        RewardFunctions(["rloom.rewards.math:math_reward"], {"label": True}, 1, {})
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match=r"(?s)needs the extra `math`.*install.*math-verify"):
        RewardFunctions(["rloom.rewards.math:math_reward"], {"solution": True}, 1, {})


def test_math_works_in_threads():
    with ThreadPoolExecutor(4) as threads:
        rewards = threads.map(lambda n: math_reward([rf"\boxed{{\sqrt{{{n * n}}}}}"], [5]), range(3, 8))
    assert list(rewards) == [[0], [0], [1], [0], [0]]


def test_only_cpu_time_runs_out_and_another_death_is_no_verdict(monkeypatch):
    process, logged = MathProcess(cpu_seconds=1.5), {}
    monkeypatch.setattr(math_module, "_PROCESS", process)
    replies = [r"\boxed{7^{7^{7^{7^{7}}}}}", r"\boxed{\sqrt{121}}"]
    assert math_reward(replies, ["x + 11", 11], log_metric=logged.__setitem__) == [0, 1]
    assert logged == {"math_reward/timed_out": 0.5}

    pid = process._process.pid
    os.kill(pid, signal.SIGSTOP)  # as on a machine that is busy with other work
    threading.Timer(2, os.kill, (pid, signal.SIGCONT)).start()
    assert process.equal("12", r"\sqrt{144}")

    os.kill(pid, signal.SIGSTOP)
    threading.Timer(0.1, os.kill, (pid, signal.SIGKILL)).start()
    with pytest.raises(ChildProcessError, match="status -9"):
        process.equal("13", r"\sqrt{169}")
