"""--add and --subtract."""

import pytest
from exports import cents, refusal, run
from helpers import kinds, only

import lineage

FEES = "order_id,shop,qty,amount,tax,fee"
BOTH = {"header": FEES, "add": ["tax"], "subtract": ["fee"]}


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("10,2,0.5", {}, 1000 + 200 - 50),
        ("10,2,0.5", {"add": ["tax", "fee"], "subtract": []}, 1000 + 200 + 50),
        ("10,2,0.5", {"add": [], "subtract": ["TAX", "Fee"]}, 1000 - 200 - 50),
        ("10,(2),-0.5", {"allow": "double_negative"}, 1000 - 200 + 50),
        ("10,,", {}, 1000),
        (",,4", {}, -400),
        (",,", {}, 0),
        ("10,,", {"fill": {"fee": "0.30"}}, 1000 - 30),
        ("10,2,0.5", {"unit_price": True}, 3 * 1000 + 200 - 50),
        ("0.004,0.004,0.002", {"round": "half-up"}, 1),  # 0.006, though each rounds to 0
        ("0.005,0.015,0.005", {"round": "half-even"}, 2),  # 0.015
        ("0.335,0.005,", {"unit_price": True}, 101),  # 1.005 + 0.005 needs no rounding
        ('"1.000,5€","2,25€",1€', {"decimal_mark": ",", "currency_sign": "€"}, 100050 + 225 - 100),
        ("1000,100,30", {"decimals": 0}, 1070),
        (f"{10**26},0.01,", {}, 10**28 + 1),
    ],
)
def test_a_rows_money(cells, options, expected):
    report = run(f"1,a,3,{cells}", **BOTH | options)
    assert cents() == {"a": expected}
    assert report["manifest"]["inputs"][0]["amount_cents"] == expected
    assert lineage.trace("shops.csv", shop="a")["rows"][0]["amount_cents"] == expected


@pytest.mark.parametrize("tax", ["n/a", "$1", "4.000"])
def test_an_unreadable_term_is_a_bad_row_that_names_its_column(tax):
    code, said = refusal(f"1,a,1,10,{tax},1", **BOTH)
    assert code == 1 and "tax" in said


@pytest.mark.parametrize("option", ["add", "subtract"])
def test_a_missing_column_is_not_zero_unless_filled(option):
    code, said = refusal("1,a,1,10", **{option: ["tip"]})
    assert code == 1 and "tip" in said
    run("1,a,1,10", fill={"tip": "0"}, **{option: ["tip"]})
    assert cents() == {"a": 1000}


@pytest.mark.parametrize("options", [{"add": ["amount"]}, {"add": ["fee"]}, {"add": ["Fee"]}])
def test_a_column_in_two_places_is_refused(options):
    assert refusal("1,a,1,10,2,1", **BOTH | options)[0] == 2


def test_a_correction_of_the_fee_alone_counts():
    assert kinds(run("1,a,1,10,2,1", "1,a,1,10,2,3", **BOTH)) == []
    assert cents() == {"a": 1000 + 200 - 300}


@pytest.mark.parametrize("last", [",,,7,3,6", "Total,,3,7,,"])
def test_a_totals_row_is_known_by_its_amount_cell(last):
    report = run(f"1,a,1,1,1,2 2,a,1,2,1,2 3,a,1,4,1,2 {last}", **BOTH)
    assert cents() == {"a": 700 + 300 - 600}
    assert only(report, "totals_row")["severity"] == "note"


def test_rejected_money_includes_the_terms():
    report = run("1,a,1,5,, 2,,1,10,2,1", bad_rows="skip", **BOTH)
    assert only(report, "rejected_money")["amount_cents"] == 1000 + 200 - 100
