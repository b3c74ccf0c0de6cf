"""Each fast path against the plain one, on seeded input that nearly suits it."""

import json
import random
from pathlib import Path

import internals
import oracle
import pytest
from helpers import HEADER, cli, kinds, rounds, sized, totals, write
from internals import make_all_ids_collide, set_sizes, spy_on, switch_off, wrap

import lineage


def with_digits(rng, shape):
    return "".join(rng.choice("0012345679") if char == "#" else char for char in shape)


AMOUNTS = [
    *("#", "##.##", "-###.#", "#,###.##", "#.###,##", "# ###", "#'###.#", "#,###,###", "#.###"),
    *("$#,###.##", "-$##", "$-#.##", "(#,###)", "##-", "##.-", "▲#", "'-#.#", "$.##", ".#", "#."),
    *("#e#", "#.#E+#", "#.#Ｅ#", "１#", "#,##", "#,###１", "", " ", "n/a", "#\n#", "#" * 29, "#_#"),
]


@pytest.mark.parametrize("seed", rounds(10, 40))
def test_amounts_by_shape(seed):
    rng = random.Random(seed)
    for _ in range(25):
        notation = rng.choice(".,"), rng.choice([None, "$"]), rng.random() < 0.5
        shapes = rng.sample(AMOUNTS, rng.randint(1, 4))
        cells = [with_digits(rng, rng.choice(shapes)) for _ in range(rng.choice([1, 5, 90]))]
        if rng.random() < 0.2:
            cells.append(internals.workbook_number(rng.choice(["1.250", "7", "-0.5"])))
        fast, plain = internals.amounts_both_ways(cells, *notation)
        assert fast.faults == plain.faults
        assert [value * 10**plain.scale for value in fast.values] == [
            value * 10**fast.scale for value in plain.values
        ]


@pytest.mark.parametrize(
    ("odd", "cents"),
    [("7.25", 725), (".25", 25), ("007.25", 725), ("7.2", 720), ("7", 700), ("-7.25", -725)],
)
def test_one_cell_of_another_shape_among_bare_amounts(odd, cents):
    cells = [f"{units}.50" for units in range(1, 100)]
    fast, _ = internals.amounts_both_ways([*cells, odd], ".", "", False)
    assert (fast.values, fast.scale) == ([*range(150, 10_000, 100), cents], 2)


@pytest.mark.parametrize("odd", ["", "7.2.5", "1.50\n2.50", "9" * 29 + ".50", "7.50x"])
def test_one_bad_cell_among_bare_amounts(odd):
    fast, _ = internals.amounts_both_ways([f"{n}.50" for n in range(99)] + [odd], ".", "", False)
    assert list(fast.faults) == [99]


@pytest.mark.parametrize("seed", rounds(5, 20))
def test_iso_days(seed, monkeypatch):
    rng = random.Random(seed)
    answers = spy_on(monkeypatch, "iso days")
    endings = ["", "T2#:1#", " 0#:3#:0#", "T1#:2#:3#.###Z", "T0#:59:59+09:00", " 23:0# -0500"]
    for _ in range(20):
        zone = rng.choice([None, "Asia/Seoul", "America/New_York", "-03:30"])
        source_zone = zone and rng.choice([None, "Europe/Berlin"])
        shapes = [rng.choice(["2026-03-1#", "202#-11-0#"]) + rng.choice(endings) for _ in "ab"]
        cells = [with_digits(rng, rng.choice(shapes)) for _ in range(rng.choice([1, 3, 80]))]
        fast, plain = internals.days_both_ways(cells, zone, source_zone)
        assert fast == plain
    assert any(answers)


def test_an_id_has_one_hash_whatever_stands_beside_it():
    rng = random.Random(1)
    shapes = [
        "#",
        "0##",
        "A-####",
        "#" * 18,
        "#" * 19,
        "0" * 20 + "#",
        "x" * 30 + "#",
        "注#",
        "a\n#",
        "#\n\n#",
        "#\n",
    ]
    for _ in range(400):
        chosen = rng.sample(shapes, rng.randint(1, 2))
        ids = [with_digits(rng, rng.choice(chosen)) for _ in range(rng.randint(1, 6))]
        fast, plain = internals.id_hashes_both_ways(ids)
        assert fast == plain


def all_that_shows(*flags):
    outcomes = [cli("run", "d", "--json", *flags)]
    if outcomes[0].code == 0:
        outcomes += [cli("trace", "shops.csv", "--shop", shop, "--json") for shop in "ab"]
        outcomes.append(cli("trace", "shops.csv", "--expect", "5", "--json"))
    for name in ("shops.csv", "shops.manifest.json"):
        Path(name).unlink(missing_ok=True)
    return outcomes


@pytest.fixture
def one_moment(monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")


TITLES = ['"Mug, 12"" tall"', '"a, ""b"", c"', "plain", '""', '"x"', '12" tall', "", '"=""1"""']
BLEMISHES = [' "a,b"', '"a" ', '"a\nb"', '"a,1,2,3,4\n5,6,7,8,9"', '"open', "a,b", '\u3000"a"']


@pytest.mark.usefixtures("one_moment")
@pytest.mark.parametrize("name", ["split quoted", "split around odd lines"])
def test_splitting(name, monkeypatch):
    rng = random.Random(name)
    answers = spy_on(monkeypatch, name)
    for _ in (turns := rounds(12, 120)):
        titles = TITLES if name == "split quoted" else ["plain", ""]
        lines = [
            f"{n},{rng.choice('ab')},1,{rng.randrange(999)}.50,{rng.choice(titles)}"
            for n in range(8)
        ]
        odd = ["", " ", ",,,,", ",,", "9,a", "9,a,1,1,,", f"9,a,1,1,{rng.choice(BLEMISHES)}"]
        for line in rng.sample(odd, rng.randint(0, 2)):
            lines.insert(rng.randint(0, len(lines)), line)
        write("d/a.csv", "\n".join(["order_id,shop,qty,amount,title", *lines, ""]))
        flags = ["--bad-rows", "skip", "--key", "title", "--exclude", "title=x"]
        fast = all_that_shows(*flags)
        with monkeypatch.context() as patch:
            switch_off(patch, "split quickly")
            assert all_that_shows(*flags) == fast
    assert sum(map(bool, answers)) > len(turns) / 4


@pytest.mark.usefixtures("one_moment")
def test_uniform_json_lines(monkeypatch):
    rng = random.Random(1)
    answers = spy_on(monkeypatch, "uniform json")
    blemishes = [
        *[("1.5", value) for value in ("true", "null", "NaN", "[1]", '{"a": 1}', '"1,5"', "1e2")],
        *[('"x"', value) for value in ('"\\ud800"', '"}"', '"\\u00e9"', "false", '"x", "memo": 1')],
        *[
            ('"qty"', '"Qty"'),
            ("}", "}, 1"),
            ("}", "} "),
            ("{", "1, {"),
            (", ", ",\n"),
            ("}", "}\n"),
        ],
    ]
    for _ in (turns := rounds(12, 120)):
        order = {"shop": rng.choice("ab"), "qty": 1, "amount": 1.5, "memo": "x"}
        lines = [
            json.dumps({"order_id": rng.randrange(5), **order}) for _ in range(rng.randint(1, 4))
        ]
        for old, new in rng.sample(blemishes, rng.randint(0, 2)):
            at = rng.randrange(len(lines))
            lines[at] = lines[at].replace(old, new, 1)
        write("d/a.jsonl", "\n".join(lines) + "\n")
        flags = [
            "--bad-rows",
            "skip",
            "--decimal-mark",
            rng.choice(".,"),
            "--exclude",
            "memo=false",
        ]
        fast = all_that_shows(*flags)
        with monkeypatch.context() as patch:
            switch_off(patch, "uniform json")
            assert all_that_shows(*flags) == fast
    assert sum(map(bool, answers)) > len(turns) / 4


@pytest.fixture
def small_pieces(monkeypatch):
    set_sizes(monkeypatch, large_drop=100, piece=150)


def long_drop(rng):
    rows = []
    for _ in range(40):
        amount = f"{rng.randrange(-50, 900)}{rng.choice(['', '.5', '.25'])}"
        status = rng.choice(["paid", "paid", "canceled", ""])
        day = f"2026-0{rng.choice('23')}-1{rng.randrange(9)}"
        currency = rng.choice(["USD"] * 9 + ["EUR"])
        order_id = rng.choice(["", "0", "注"]) + str(rng.randrange(30))
        rows.append(
            [order_id, rng.choice("abc"), rng.randint(-1, 3), amount, status, day, currency]
        )
    blemish = rng.choice(["none"] * 6 + ["amount", "lines", "blank", "total"])
    if blemish in ("amount", "lines"):
        rng.choice(rows)[3 if blemish == "amount" else 4] = '"x' + "\n1,a,1,1,,," * 20 + '"'
    if blemish == "blank":
        rows.insert(20, [])
    if blemish == "total":
        rows.append(
            [rng.choice(["", "T"]), "a", 1, sum(float(row[3]) for row in rows), *rows[0][4:]]
        )
    header = "order_id,shop,qty,amount,status,order_date,currency"
    end = rng.choice(["\n", "\r\n"])
    return end.join([header, *(",".join(map(str, row)) for row in rows)]) + rng.choice(["", end])


@pytest.mark.usefixtures("one_moment", "small_pieces")
def test_pieces(monkeypatch):
    rng = random.Random(1)
    answers = spy_on(monkeypatch, "join pieces")
    for turn in (turns := rounds(8, 60)):
        write("d/1.csv", long_drop(rng))
        write("d/2.csv", long_drop(rng))
        options = ["--period=2026-03", "--key=shop", "--unit-price", "--bad-rows=skip"]
        options += ["--exclude=status=cancelled", "--exclude=status=canceled", "--only=status=paid"]
        flags = ["--duplicates", rng.choice(["last", "first", "sum", "last-drop"])]
        flags += rng.sample(options, rng.randint(0, 3))
        fast = all_that_shows(*flags, "--jobs", 1 + 2 * (turn % 6 == 5))
        with monkeypatch.context() as patch:
            set_sizes(patch, large_drop=1 << 30)
            assert all_that_shows(*flags) == fast
    assert sum(map(bool, answers)) > len(turns) * 5 / 3


@pytest.mark.usefixtures("small_pieces")
def test_pieces_of_bytes_that_have_changed_since_are_not_used(monkeypatch):
    rows = "".join(f"{n},a,1,1.00\n" for n in range(60))
    write("a.csv", HEADER + rows)

    def read_then_change(read_piece, *args):
        piece = read_piece(*args)
        write("a.csv", HEADER + rows.replace("1.00", "2.00"))
        return piece

    wrap(monkeypatch, "read a piece", read_then_change)
    lineage.run("a.csv")
    assert totals() == {"a": (60, 60, 60 * 200)}
    assert lineage.verify("shops.csv")["ok"]


def test_a_large_file_that_is_no_drop_is_not_loaded(monkeypatch):
    write("d/a.csv", HEADER + "1,a,1,1\n")
    write("d/log.csv", "time,level,message\n" + "12:00,info,all is well\n" * 400_000)
    loaded = spy_on(monkeypatch, "load a file")
    outcome = cli("run", "d", "--json", "--jobs", 1)
    assert (outcome.code, "missing_column" in kinds(outcome.json)) == (1, True)
    assert max(map(len, loaded)) < 100


def test_the_table_of_ids_grows_past_a_poor_guess():
    write("d/1.csv", HEADER + "".join(f"{n * 7919 % 3000},a,1,1\n" for n in range(6000)))
    write("d/2.csv", f"order_id,shop,qty,amount,memo\n5,a,1,2,{'x' * 500_000}\n")
    lineage.run("d")
    assert totals() == {"a": (3000, 3000, 2999 * 100 + 200)}


def nearly_plain_drop(rng):
    """A drop that suits a fast path, often with a blemish that must make that path step aside."""
    decimals, quote = rng.choice([[0], [2], [0, 1, 2], [3], [2, 4]]), rng.choice(["", '"'])
    rows = [["order_id", "shop", "qty", "amount", "status"]]
    for order in (oracle.random_order(rng) for _ in range(rng.randint(1, 80))):
        amount = f"{order.cents / 100:.{rng.choice(decimals)}f}"
        rows.append([order.order_id[-5:], order.shop[:4], str(order.qty), amount, order.status])
    rows = [[quote + cell + quote for cell in row] for row in rows]
    for _ in range(rng.choice([0, 1, 1, 2])):
        row = rng.choice(rows)
        blemishes = [
            "",
            " ",
            '""',
            '"',
            'a"b"',
            '"a""b"',
            '"1\n2"',
            '"1,2"',
            ' "1"',
            "1,",
            "-",
            "1.",
            "1-1",
            "01",
            "1_0",
        ]
        row[rng.randrange(len(row))] = rng.choice([*blemishes, "9" * 20, "1.2.3", "-0", "1.50"])
    if rng.random() < 0.2:
        rows.insert(rng.randint(0, len(rows)), rng.choice([[], [""] * 5, [" "] * 5]))
    end = rng.choice(["\n", "\r\n", "\r"])
    return end.join(map(",".join, rows)) + rng.choice(["", end, end, end * 2])


def everything(*flags):
    outcome = cli("run", "d", "--json", *flags)
    traces = [
        cli("trace", "shops.csv", "--shop", shop[:4], "--json")
        for shop in oracle.SHOPS
        if outcome.code == 0
    ]
    for name in ("shops.csv", "shops.manifest.json", "rows.jsonl"):
        Path(name).unlink(missing_ok=True)
    return outcome, traces


@pytest.mark.parametrize("seed", rounds(8, 150))
def test_fast_paths_and_workers_agree_with_the_general_path(seed, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    rng = random.Random(seed)
    for day in range(3):
        write(f"d/{day}.csv", nearly_plain_drop(rng))
    columns = [
        {"name": "amount", "type": "decimal", "min": 0},
        {"name": "shop"},
        {"name": "qty", "type": "integer"},
    ]
    write("c.json", json.dumps({"required_columns": columns, "on_change": {"range": "warn"}}))
    flags = ["--bad-rows", "skip", "--duplicates", rng.choice(["last", "first", "sum"])]
    flags += rng.choice(
        [
            [],
            ["--round", "half-even"],
            ["--round", "half-up", "--contract", "c.json", "--conformed", "rows.jsonl"],
        ]
    )
    fast = everything(*flags, "--jobs", 1 + seed % sized(2, 4))
    for step in ("split quickly", "amounts by shape", "cast a plain column"):
        switch_off(monkeypatch, step)
    make_all_ids_collide(monkeypatch)
    assert everything(*flags, "--jobs", 1) == fast
