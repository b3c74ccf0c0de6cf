"""Questions in a run with several sources."""

import pytest
from answers import counted, offers, questions
from channels import cents, deliver, run_with
from helpers import HEADER, totals

OF_B = '[[source]]\nfiles = "b*.csv"\ncolumn = ["order_id=id"]\n'
PLAIN = HEADER + "1,a,2,10.00\n"


def priced(options, kind):
    """The totals under the answers of the only question. Each is tried."""
    done = run_with(options)
    assert (done.code, list(questions(done.json))) == (1, [kind])
    answers = questions(done.json)[kind]["answers"]
    for answer in answers:
        assert counted(run_with(options, *answer["arguments"])) == answer["amount_cents"]
    return {answer["arguments"][0]: answer["amount_cents"] for answer in answers}


@pytest.mark.parametrize(
    ("rule", "as_one"), [("last", 300), ("first", 1000), ("sum", 1300), ("last-drop", 300)]
)
def test_an_id_of_two_sources_and_shops_is_asked_about_whatever_the_rule(rule, as_one):
    deliver({"a-1.csv": PLAIN, "b-2.csv": "id,shop,qty,amount\n1,b,1,3.00\n"})
    options = f'duplicates = "{rule}"\n{OF_B}'
    answers = questions(run_with(options).json)["repeated_id"]
    assert {words.split()[0]: total for words, total in offers(answers).items()} == {
        "--key": 1300,
        "--allow": as_one,
    }
    assert cents(options, "--key", "shop") == 1300
    assert totals() == {"a": (1, 2, 1000), "b": (1, 1, 300)}


def test_the_key_that_is_offered_works_where_the_sources_name_the_shop_differently():
    deliver({"a.csv": PLAIN, "b.csv": "id,Store,qty,amount\n1,b,1,3.00\n"})
    options = 'duplicates = "sum"\n' + OF_B.replace('"]', '", "shop=Store"]')
    assert priced(options, "repeated_id") == {"--key": 1300, "--allow": 1300}


def test_an_id_of_two_sources_and_one_shop_follows_the_rule():
    deliver({"a.csv": PLAIN, "b.csv": "id,shop,qty,amount\n1,a,1,3.00\n"})
    assert cents('duplicates = "sum"\n' + OF_B) == 1300
    assert totals() == {"a": (1, 3, 1300)}


def test_row_numbers_of_two_sources_do_not_collide():
    deliver({"a.csv": "amount\n1.00\n", "b.csv": "Sum\n20.00\n"})
    run_wide = 'column = ["qty="]\nfill = ["order_id={row}", "shop={file}"]\n'
    assert cents(run_wide + '[[source]]\nfiles = "b.csv"\ncolumn = ["amount=Sum"]') == 2100


def test_an_answer_that_would_change_another_source_is_only_named():
    deliver({"a.csv": PLAIN, "b.csv": "id,shop,qty,price\n2,b,3,1.00\n"})
    options = OF_B.replace('"]', '", "amount=price"]')
    assert priced(options, "unit_price") == {"--no-unit-price": 1000 + 100}
    message = questions(run_with(options).json)["unit_price"]["message"]
    assert "--unit-price" in message and "[[source]]" in message
    assert cents(options + "unit-price = true") == 1000 + 300
    assert cents(options + "unit-price = false") == 1000 + 100
    assert cents(options + "no-unit-price = true") == 1000 + 100


def test_one_sources_answer_does_not_settle_anothers_question():
    deliver(
        {"a.csv": "id,shop,qty,price\n1,a,2,10.00\n", "b.csv": "id,shop,qty,price\n2,b,3,1.00\n"}
    )
    options = 'column = ["order_id=id", "amount=price"]\n' + OF_B + "unit-price = true"
    assert questions(run_with(options).json)["unit_price"]["file"] == "a.csv"


def test_the_status_of_one_source_is_asked_about_though_the_other_has_no_such_column():
    rows = "id,shop,qty,amount,Status\n2,b,1,3.00,Paid\n3,b,1,50.00,Cancelled\n"
    deliver({"a.csv": PLAIN, "b.csv": rows})
    assert priced(OF_B, "not_revenue")["--allow"] == 1000 + 300 + 5000
    assert cents(OF_B + 'exclude = ["Status=Cancelled"]') == 1000 + 300


def test_an_answer_repeats_the_list_of_the_file_that_it_replaces():
    rows = "id,shop,qty,amount,Status\n1,b,1,3.00,Paid\n2,b,1,50.00,Void\n3,b,1,700.00,Failed\n"
    deliver({"b.csv": rows})
    assert priced(OF_B + 'exclude = ["Status=Void"]', "not_revenue")["--exclude"] == 300


def test_a_drop_in_cents_is_pointed_to_a_source_that_settles_it():
    deliver(
        {
            "a.csv": HEADER + "1,a,1,10.50\n2,a,1,12.25\n3,a,1,9.00\n",
            "b.csv": HEADER + "4,b,1,1150\n5,b,1,975\n6,b,1,1000\n",
        }
    )
    assert "[[source]]" in questions(run_with("").json)["unit"]["message"]
    assert cents('[[source]]\nfiles = "b.csv"\ndecimals = 0') == 3175 + 3125


@pytest.mark.parametrize("heading", ["currency", "Währung"])
def test_two_sources_with_a_currency_each_are_asked_about(heading):
    deliver(
        {
            "a.csv": "order_id,shop,qty,amount,currency\n1,a,1,10.00,USD\n",
            "b.csv": f"id,shop,qty,amount,{heading}\n2,b,1,3.00,EUR\n",
        }
    )
    done = run_with(OF_B)
    assert (done.code, list(questions(done.json))) == (1, ["mixed_currency"])


def test_a_file_that_no_source_takes_is_asked_about_and_its_answer_keeps_the_sources_drops():
    deliver({"b.txt": "id,shop,qty,amount\n2,b,1,3.00\n", "a.csv": PLAIN})
    deliver({"late.txt": HEADER + "3,c,1,50.00\n"})
    options = OF_B.replace("b*.csv", "b*.txt")
    assert priced(options, "unread_file") == {"--glob": 6300, "--allow": 1300}
