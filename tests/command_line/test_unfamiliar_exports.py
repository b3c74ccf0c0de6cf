"""A user who starts with `run FILE`, and adds flags until it is no longer refused."""

import shlex

import pytest
from exports import cents
from helpers import cli, write

SHOPIFY = """\
Name,Financial Status,Currency,Total,Created at,Lineitem quantity,Lineitem price,Vendor
#1001,paid,USD,58.00,2026-03-01 10:02:10 -0500,2,14.00,Harbor
#1001,,,,2026-03-01 10:02:10 -0500,1,30.00,Harbor
#1002,paid,USD,42.00,2026-03-02 21:40:01 -0500,3,14.00,Harbor
#1003,paid,USD,19.50,2026-03-03 08:14:58 -0500,1,9.50,Quay
#1003,,,,2026-03-03 08:14:58 -0500,2,5.00,Quay
"""
AMAZON = """\
settlement-id|total-amount|order-id|marketplace-name|amount-type|amount|quantity-purchased
5501|52.70|||||
5501||111-01|Amazon.com|ItemPrice|40.00|2
5501||111-01|Amazon.com|ItemFees|-6.00|
5501||111-02|Amazon.com|ItemPrice|22.00|1
5501||111-02|Amazon.com|ItemFees|-3.30|
""".replace("|", "\t")
GERMAN = """\
Bestellnummer;Datum;Filiale;Menge;Betrag
B-1;01.03.2026;Köln;2;1.234,56 €
B-2;02.03.2026;München;1;89,90 €
B-3;02.03.2026;Köln;4;2.000,00 €
Summe;;;7;3.324,46 €
"""
JAPANESE = """\
注文番号,注文日,店舗名,数量,金額
A-1,2026/3/1,東京商店,2,"12,800円"
A-2,2026/3/2,大阪屋,1,980円
"""
KOREAN = """\
3월 매출 내역
거래일자,매장명,상품명,결제금액
2026.03.01,서울상회,머그,"12,000원"
2026.03.01,서울상회,머그,"12,000원"
2026.03.02,부산마트,주전자,"45,500원"
"""
GERMAN_FLAGS = "order_id=Bestellnummer shop=Filiale qty=Menge amount=Betrag"
GERMAN_FLAGS += " '--currency-sign €' '--decimal-mark ,'"
GERMAN_CENTS = {"Köln": 123456 + 200000, "München": 8990}
JAPANESE_FLAGS = "order_id=注文番号 shop=店舗名 qty=数量 amount=金額 '--currency-sign 円'"
KOREAN_FLAGS = "'--fill order_id={row}' shop=매장명 qty= amount=결제금액 '--currency-sign 원'"
SHOPIFY_FLAGS = "order_id=Name shop=Vendor 'qty=Lineitem quantity' '--duplicates sum'"
SHOPIFY_CENTS = {"Harbor": 2 * 1400 + 3000 + 3 * 1400, "Quay": 950 + 2 * 500}


def follow(text, encoding, *tries):
    """Each try adds whole flags, or ROLE=NAME. The refusal before it must have listed the NAME."""
    words = ["run", write("export.txt", text.encode(encoding))]
    for additions in tries:
        outcome = cli(*words, "--json")
        stops = {found["kind"] for found in outcome.json["findings"] if found["severity"] == "stop"}
        expected = "missing_column" if "shop=" in additions else "bad_row"
        assert (outcome.code, stops) == (1, {"encoding" if "--encoding" in additions else expected})
        for addition in shlex.split(additions):
            if addition.startswith("--"):
                words += addition.split()
            else:
                assert addition.split("=")[1] in outcome.err, addition
                words += ["--column", addition]
    outcome = cli(*words)
    assert outcome.code == 0, outcome.err
    return outcome


def test_shopify_by_order_totals():
    follow(SHOPIFY, "utf-8", f"{SHOPIFY_FLAGS} amount=Total", "'--fill Total=0'")
    assert cents() == SHOPIFY_CENTS


def test_shopify_by_line_items():
    follow(SHOPIFY, "utf-8", f"{SHOPIFY_FLAGS} 'amount=Lineitem price' --unit-price")
    assert cents() == SHOPIFY_CENTS


def test_amazon_settlement():
    follow(
        AMAZON,
        "utf-8",
        "shop=marketplace-name qty=quantity-purchased '--duplicates sum'",
        "'--fill quantity-purchased=1' '--bad-rows skip'",
    )
    assert cents() == {"Amazon.com": 4000 - 600 + 2200 - 330}


def test_german():
    follow(GERMAN, "utf-8-sig", GERMAN_FLAGS)
    assert cents() == GERMAN_CENTS


def test_german_as_excel_saves_it():
    follow(GERMAN, "cp1252", "'--encoding cp1252'", GERMAN_FLAGS)
    assert cents() == GERMAN_CENTS


ASIAN = pytest.mark.parametrize(
    ("text", "encoding", "flags", "expected"),
    [
        (JAPANESE, "cp932", JAPANESE_FLAGS, {"東京商店": 12800, "大阪屋": 980}),
        (KOREAN, "cp949", KOREAN_FLAGS, {"서울상회": 2 * 12000, "부산마트": 45500}),
    ],
    ids=["yen", "won"],
)


@ASIAN
def test_yen_and_won_reach_their_total(text, encoding, flags, expected):
    outcome = follow(text, encoding, f"'--encoding {encoding}'", f"{flags} '--decimals 2'")
    assert f"Counted {sum(expected.values()):,}" in outcome.out


@ASIAN
def test_yen_and_won_may_have_no_cents(text, encoding, flags, expected):
    follow(text, encoding, f"'--encoding {encoding}'", f"{flags} '--decimals 0'")
    assert cents() == expected
