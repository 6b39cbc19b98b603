import datetime as dt
import gzip

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from qrover.core.errors import InputError
from qrover.tables import codes, files, hashing
from qrover.tables.sources import read_table

CLEAN = "state,next_state,reward\ntrès usé,007,1250.5\n007,NA,-0.25\nNA,très usé,3\n"
FRAME = {
    "state": ["très usé", "007", "NA"],
    "next_state": ["007", "NA", "très usé"],
    "reward": [1250.5, -0.25, 3.0],
}
NAMES = list(FRAME)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def content(table):
    labels, codes = table.labels(["state"], ["next_state"])
    return dict(zip(NAMES, [*map(labels.take, codes), table.numbers("reward").tolist()], strict=True))


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (path := tmp_path / "t [1].csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_table(path, NAMES, **options)

    return read


FORMS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1250", "1.250"),
    "title": "Plan, state of May; draft\n\n" + CLEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "spaced quotes": CLEAN.replace(",1250.5", ', "1,250.5" '),
    "words": CLEAN.replace("next_state", "Next State"),
    "trailing separator": CLEAN.replace("5\n", "5,\n"),
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "no-break space": CLEAN.replace(" ", "\u00a0", 1),
    "invisible space": CLEAN.replace("usé", "u\u200bsé", 1),
    "old mac": CLEAN.replace("\n", "\r"),
    **{
        x: CLEAN.replace("\n", "\r\n").encode(x)
        for x in ("cp1252", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    assert content(read(FORMS[form])) == FRAME


@pytest.mark.parametrize("write", ["write_parquet", "write_ndjson", "write_json", "write_excel"])
def test_other_formats(tmp_path, write):
    getattr(pl.DataFrame(FRAME), write)(tmp_path / "t.xlsx")
    assert content(read_table(tmp_path / "t.xlsx", NAMES)) == FRAME


@pytest.mark.parametrize(
    "make",
    [
        dict,
        pl.DataFrame,
        pl.LazyFrame,
        pd.DataFrame,
        lambda x: pd.DataFrame(x).astype("category").set_index("state"),
    ],
)
def test_frames(make):
    assert content(read_table(make(FRAME), NAMES)) == FRAME


def test_a_workbook_keeps_digits_names_and_row_numbers(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx", {"default_date_format": "yyyy-mm-dd"}) as book:
        book.add_worksheet("notes").write(0, 0, "state")
        sheet, day = book.add_worksheet("model"), dt.date(2020, 1, 2)
        rows = [
            ["Title"],
            [],
            [*NAMES, "day"],
            [1, "NA", 1e-12, day],
            [],
            ["NA", 1, "1/3", day],
            [1, 1, 1 / 7, day],
        ]
        for number, row in enumerate(rows, 2):
            sheet.write_row(number, 1, row)
    table = read_table(tmp_path / "t.xlsx", NAMES)
    assert content(table)["state"] == ["1", "NA", "1"]
    assert content(table)["reward"] == pytest.approx([1e-12, 1 / 3, 1 / 7], rel=1e-15, abs=0)
    assert table.labels(["day"])[0] == ["2020-01-02"]
    assert table.place(1).endswith("sheet 'model', row 8: ")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["25%", "1/3", "½", "1e-3", " .5 ", "12.5 %"], [0.25, 1 / 3, 0.5, 0.001, 0.5, 0.125]),
        (["−5", "(5)", "5-", "-$5", "$-5", "+5 €"], [-5, -5, -5, -5, -5, 5]),
        (["1,250", "0.5", "1,000,000"], [1250, 0.5, 1e6]),
        (["1,250", "0,5", "1.250", "1\u00a0250,5"], [1.25, 0.5, 1250, 1250.5]),
        (["1.250", "3"], [1.25, 3]),
    ],
)
def test_numbers_as_typed(read, cells, numbers):
    assert read("state\treward\n" + "".join(f"a\t{x}\n" for x in cells)).numbers("reward").tolist() == numbers


def test_an_ambiguous_number_is_settled_by_its_neighbours_or_refused(read):
    text = "state;reward;p\na;2;0,5\na;1.250;0,5\n"
    assert read(text).numbers("reward", beside=["p"]).tolist() == [2, 1250]
    assert read(text, decimal=".").numbers("reward").tolist() == [2, 1.25]
    with pytest.raises(InputError, match="line 3: reward is '1.250', which may mean 1.25 or 1250"):
        read(text).numbers("reward")


@pytest.mark.parametrize(
    "cell", ["nan", "inf", "1/0", "1.5/3", "1 2", "--1", "1,2,3", "5 kg", "", "1/2/2020", "%"]
)
def test_a_bad_number_names_its_line_past_titles_gaps_and_line_breaks(read, cell):
    with pytest.raises(InputError, match="line 6: reward is"):
        read(f'Title\nstate,reward\n"two\nlines",1\n\nb,"{cell}"\n').numbers("reward")


def test_flags(read):
    table = read("state,end\n" + "".join(f"a,{x}\n" for x in ["1", "TRUE", " yes", "0", "No", "", "1.0"]))
    assert table.flags("end").tolist() == [True, True, True, False, False, False, True]
    with pytest.raises(InputError, match="line 3: end is '2'"):
        read("state,end\na,1\na,2\n").flags("end")


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["10", "-2", "0", "10"], [-2, 0, 10]),
        (["3", " 3", "3.0", "1"], [1, 3]),
        (["7", "007", "+7", "-0"], ["7", "007", "+7", "-0"]),
        (["1"] * 200 + ["01"], ["1", "01"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1", str(10**15), "-9"], [-9, 1, 10**15]),
        (["1", "9" * 30], ["1", "9" * 30]),
    ],
)
def test_only_plain_integers_become_integers(read, cells, labels):
    assert read("state\n" + "\n".join(cells)).labels(["state"])[0] == labels


@pytest.mark.parametrize("prefix", ["", "s"])
def test_long_columns_with_runs_and_late_newcomers(read, prefix):
    rng = np.random.default_rng(0)
    state, target = np.arange(30_000) // 20, np.append(rng.integers(0, 5, 29_999), 9_999)
    table = read(
        "state,next_state\n"
        + "".join(f"{prefix}{a},{prefix}{b}\n" for a, b in zip(state, target, strict=True))
    )
    for names, numbers in [(["state", "next_state"], [state, target]), (["next_state"], [target])]:
        labels, codes = table.labels(*([name] for name in names))
        assert [[str(x) for x in labels.take(each)] for each in codes] == [
            [f"{prefix}{x}" for x in y] for y in numbers
        ]


CELLS = st.text('ab,;"\n é01', min_size=1, max_size=4).filter(lambda x: x == x.strip() and not x.isdigit())


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(st.tuples(CELLS, st.integers(-3, 3), CELLS, st.integers(0, 2**40)), min_size=1),
    st.sampled_from(",;\t"),
)
def test_tuples_survive_a_file(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    pl.DataFrame(rows, ["p", "q", "r", "s"], orient="row").write_csv(path, separator=separator)
    labels, (first, second) = read_table(path, list("pqrs")).labels(["p", "q"], ["r", "s"])
    assert [a + b for a, b in zip(labels.take(first), labels.take(second), strict=True)] == rows
    assert len(set(labels)) == len(labels)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "is empty"),
        ("state,reward\n,\n", "no rows"),
        ("state,reward\na,1\nb,0,5\n", "line 3: there are 3 cells"),
        ('state,reward\na,1\n"b,2\nc,3\n', "line 3: a cell does not end"),
        ("a,go,a,1\nb,go,a,2\n", "no column 'reward'. Its columns are 'a', 'go', 'a', '1'"),
        ("state,reward,reward\na,1,2\n", "2 columns named 'reward'"),
        ('{"reward": 1}\n\n{"reward": NaN}\n', "line 3: NaN"),
        ('{"reward": 1}\n\n{"reward": "x"}\n', "line 3: reward is 'x'"),
        ('{"reward": ' + "[" * 100_000 + "]" * 100_000 + "}", "line 1"),
        (b"PK\x03\x04 cut short", "cannot be read"),
        (b"PAR1 cut short", "cannot be read"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot be read"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\x81\x8d\x00", "is not UTF-8"),
    ],
    ids=lambda x: repr(x)[:30],
)
def test_a_broken_file_is_refused_with_its_cause(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data).numbers("reward")


def test_an_encoding_can_be_named(read):
    assert read("state\nизношен\n".encode("cp1251"), encoding="cp1251").labels(["state"])[0] == ["изношен"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("label", ["€", "café", "±", "°C", "crème", "a\u00a0b"])
@pytest.mark.parametrize("rows", [1, 500])
def test_symbols_survive_their_encoding(read, encoding, label, rows):
    text = "state,reward\n" + "".join(f"{label},{label}{i}\n" for i in range(rows))
    assert read(text.encode(encoding)).labels(["state"])[0] == [label]


def test_text_past_what_is_examined_is_utf8_or_refused(read, monkeypatch):
    monkeypatch.setattr(files, "EXAMINED_BYTES", 100)
    text = "state\n" + "a\n" * 100 + "usé\n"
    assert read(text).labels(["state"])[0] == ["a", "usé"]
    with pytest.raises(InputError, match="line 102: this is not UTF-8 text"):
        read(text.encode("cp1252"))


def test_all_missing_columns_are_named_at_once(read):
    wanted = {"state": ["state"], "action": ["action"], "next_state": ["next_state"]}
    with pytest.raises(InputError) as refusal:
        read("state,acton,to,profit\na,1,2,3\n").columns(wanted)
    assert str(refusal.value).endswith(
        "no column 'action', no 'next_state', no 'reward' or 'cost'. Did you mean 'acton'? Its columns are "
        "'state', 'acton', 'to', 'profit'. Name the right ones with action=, next_state=, reward= or cost=."
    )


@pytest.mark.parametrize("prefix", ["s", None])
def test_long_columns_are_numbered_as_short_ones_are(prefix):
    cells = pl.Series(np.random.default_rng(0).integers(0, 50_000, 150_000))
    cells = prefix + cells.cast(pl.String) if prefix else cells
    for compiled, plain in zip(hashing.factorize(cells), codes.factorize(cells), strict=True):
        assert np.array_equal(compiled, plain)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "machine.csv").touch()
    with pytest.raises(InputError, match="Did you mean 'machine.csv'"):
        read_table(tmp_path / "machin.csv", NAMES)


def test_cells_with_one_hash_stay_apart(monkeypatch):
    by_hash = hashing._by_hash
    monkeypatch.setattr(
        hashing, "_by_hash", lambda cells, seed: by_hash(cells if seed else cells.str.head(1), seed)
    )
    monkeypatch.setattr(codes, "COMPILED_FROM", 0)
    distinct, places = codes.factorize(pl.Series(["ab", None, "ac", "ab"]))
    assert (distinct.to_list(), places.tolist()) == (["ab", "ac"], [0, -1, 1, 0])


def test_a_true_number_among_decimal_commas_is_not_taken_for_thousands():
    with pytest.raises(InputError, match="row 1: reward is '1.125', which may mean"):
        read_table({"reward": ["0,5", 1.125]}, NAMES).numbers("reward")
    assert read_table({"reward": ["0,5", 1.125]}, NAMES, decimal=".").numbers("reward").tolist() == [
        0.5,
        1.125,
    ]


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#REF!"])
@pytest.mark.parametrize("suffix", ["xlsx", "csv"])
def test_a_formula_error_is_no_flag_number_or_label(error, suffix, tmp_path):
    (tmp_path / "t.csv").write_text(f"state,reward\na,1\nb,\nc,{error}\n")
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([["state", "reward"], ["a", 1], ["b"], ["c"]]):
            sheet.write_row(number, 0, row)
        sheet.write_formula(3, 1, "=1/0", None, error)
    table = read_table(tmp_path / f"t.{suffix}", NAMES)
    for use in (
        lambda: table.flags("reward"),
        lambda: table.numbers("reward", optional=True),
        lambda: table.labels(["reward"], optional=True),
    ):
        with pytest.raises(InputError, match=f" 4: reward is '{error}'"):
            use()


def test_a_formula_without_its_value_is_not_an_empty_cell(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["state", "terminated"])
        sheet.write(1, 0, "a")
        sheet.write_formula(1, 1, "=1=1", None, "")
    with pytest.raises(InputError, match="row 2: terminated is '#UNCALCULATED'"):
        read_table(tmp_path / "t.xlsx", NAMES).flags("terminated")


def test_lists_of_numbers_read_as_a_frame_does():
    columns = {"state": [3, np.int64(1), 2], "reward": [1, np.float32(0.5), None], "id": [2**70, 1, 1]}
    table = read_table(columns, NAMES)
    assert table.labels(["state"])[0] == [1, 2, 3]
    assert table.column("reward").to_list() == [1, 0.5, None]
    assert table.column("reward").dtype == pl.Float64
    assert table.labels(["id"])[0] == [2**70, 1]


@pytest.mark.parametrize("frame", ["%s", "[%s]"])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_may_nest_up_to_a_limit(frame, opening, closing, tmp_path):
    for depth in (62, 64):
        record = f'{{"state": "{"[" * 99}", "x": {opening * depth}1{closing * depth}}}'
        (tmp_path / f"{depth}.json").write_text(frame % record)
    assert len(read_table(tmp_path / "62.json", NAMES)) == 1
    with pytest.raises(InputError, match="nested over 64 deep"):
        read_table(tmp_path / "64.json", NAMES)
