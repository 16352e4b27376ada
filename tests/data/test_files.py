"""Users' tables, as they really save them."""

import json

import openpyxl
import pandas as pd
import pytest

from causal import CausalError, CausalWarning, Pairs, Prompts, concepts, tasks
from tests.conftest import A, B

HEADER = ["clean", "corrupt", "answer", "foil", "group"]
ROWS = [[A, B, " Mary", " John", "NA"], ["None", "Zoë's; café", " 007", "007", "007"]]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
CSV = FRAME.to_csv(index=False)


def rows_of(pairs):
    return pairs.to_frame()[HEADER].to_numpy().tolist()


@pytest.mark.parametrize(
    "name, text",
    [
        ("plain.csv", CSV),
        ("bom.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("semicolons.csv", FRAME.to_csv(index=False, sep=";")),
        ("tabs.tsv", FRAME.to_csv(index=False, sep="\t")),
        ("index.csv", FRAME.to_csv()),
        ("case.CSV", CSV.replace("clean,corrupt", "Clean, CORRUPT ")),
        ("title.csv", "My study,,,,\n\n" + CSV.replace("NA\n", "NA\n,,,,\n") + "\n\n"),
        ("spaced.csv", FRAME.to_csv(index=False, sep="|", quoting=1).replace("|", ", ")),
        ("list.json", FRAME.to_json(orient="records", indent=1)),
        (
            "lines.jsonl",
            "\n\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS),
        ),
    ],
)
def test_text_files_give_the_clean_files_result(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert rows_of(Pairs.read(tmp_path / name)) == ROWS


def test_workbooks_frames_and_datasets(tmp_path):
    book = openpyxl.Workbook()
    for row in [["A title"], [], HEADER, *ROWS]:
        book.active.append(row)
    book.create_sheet("notes").append(["nothing here"])
    book.save(tmp_path / "pairs.xlsx")
    for source in (tmp_path / "pairs.xlsx", FRAME):
        assert rows_of(Pairs.read(source)) == ROWS
    datasets = pytest.importorskip("datasets")
    assert rows_of(Pairs.read(datasets.Dataset.from_pandas(FRAME))) == ROWS


def test_named_columns_spans_and_numbers(tmp_path):
    (tmp_path / "p.csv").write_text("sentence,span:who,weight\nAnn ran,Ann,0.5\n")
    prompts = Prompts.read(tmp_path / "p.csv", columns={"text": "sentence"})
    assert (prompts.text, prompts.spans, prompts.data) == (
        ["Ann ran"],
        {"who": [(0, 3)]},
        {"weight": [0.5]},
    )


@pytest.mark.parametrize(
    "content, words",
    [
        (b"clean,corrupt\na,b\nc,\n", "row 3: 'corrupt' is empty"),
        (b"clean,corrupt\na,b,c\n", "row 2: more cells"),
        (b'clean,corrupt\n"a,b\n', "row 2: broken quoting"),
        (b"clean,corrupt\ncaf\xe9,b\n", "row 2: not UTF-8"),
        (b"first,second\na,b\n", "no header row"),
        (b"clean,corrupt\n", "no examples"),
        (b"", "no header row"),
    ],
)
def test_errors_name_the_file_row_and_cause(tmp_path, content, words):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(CausalError, match=f"bad.csv.*{words}"):
        Pairs.read(tmp_path / "bad.csv")


@pytest.mark.parametrize("content", ["Prompt\n\ntext\na cat\n", "text\na cat\ntext\n"])
def test_a_single_column_with_two_possible_headers_is_refused(content, tmp_path):
    (tmp_path / "words.csv").write_text(content)
    with pytest.raises(CausalError, match="row 3.*could be the header"):
        Prompts.read(tmp_path / "words.csv")
    assert Prompts.read(pd.DataFrame({"text": ["a", "text"]})).text == ["a", "text"]


def test_one_space_after_a_comma_is_not_the_answers(tmp_path):
    (tmp_path / "p.csv").write_text('text, answer\nGo to,  Paris\n"Hi, you", " there"\n')
    prompts = Prompts.read(tmp_path / "p.csv")
    assert (prompts.text, prompts.answer) == (["Go to", "Hi, you"], [" Paris", " there"])


def test_quotes_in_tab_separated_text_are_text(tmp_path):
    texts = ['"It is late', 'she said"', "and left"]
    (tmp_path / "p.tsv").write_text("text\tanswer\n" + "".join(f"{text}\t.\n" for text in texts))
    assert Prompts.read(tmp_path / "p.tsv").text == texts
    texts += ["two\nlines"]
    pd.DataFrame({"text": texts, "answer": "."}).to_csv(tmp_path / "p.tsv", sep="\t", index=False)
    assert Prompts.read(tmp_path / "p.tsv").text == texts


@pytest.mark.parametrize(
    "value, layout, outcome",
    [
        (0.5, "0%", "cell C2 stores 0.5"),
        ("=A2", "General", "cell C2 is a formula"),
        ("#N/A", "General", "cell C2 holds the error"),
        (7, "000", ["007"]),
        (1999, "General", ["1999"]),
    ],
)
def test_a_cell_is_read_as_it_is_shown_or_named(value, layout, outcome, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text", "answer", "foil"])
    book.active.append(["It is", " all", value])
    book.active["C2"].number_format = layout
    book.save(tmp_path / "p.xlsx")
    if isinstance(outcome, list):
        assert Prompts.read(tmp_path / "p.xlsx").foil == outcome
    else:
        with pytest.raises(CausalError, match=outcome):
            Prompts.read(tmp_path / "p.xlsx")


def test_nested_records(tmp_path):
    targets = {"target_true": {"str": "Paris"}, "target_new": {"str": "Rome"}}
    rewrite = {"prompt": "The {} is in", "subject": "Louvre"} | targets
    (path := tmp_path / "facts.json").write_text(json.dumps([{"requested_rewrite": rewrite}]))
    for facts in (Prompts.read(path), tasks.read_known_facts(path)):
        assert (facts.text, facts.answer, facts.foil) == (
            ["The Louvre is in"],
            [" Paris"],
            [" Rome"],
        )
        assert facts.spans == {"subject": [(4, 10)]}
    path.write_text(json.dumps([{"item": {"words": "Hello"}}]))
    assert Prompts.read(path, columns={"text": "item.words"}).text == ["Hello"]


def test_a_treebank_keeps_the_lemma_underscore_and_counts_what_it_skips(tmp_path):
    def sentence(*words):
        return "".join(
            f"{n}\t{w}\t{w}\t{tag}\t_\t_\t0\troot\t_\t_\n" for n, (w, tag) in enumerate(words, 1)
        )

    text = sentence(("a", "X"), ("_", "SYM")) + "\n" + sentence(("b", "_")) + "\n"
    (tmp_path / "bank.conllu").write_text(text)
    assert concepts.read_conllu(tmp_path / "bank.conllu", "lemma").data["lemma"] == [
        ["a", "_"],
        ["b"],
    ]
    with pytest.warns(CausalWarning, match="skipped 1 of 2"):
        assert concepts.read_conllu(tmp_path / "bank.conllu").text == ["a _"]


def test_blimp_counts_the_pairs_that_it_skips(tmp_path):
    pairs = [("He runs.", "They runs."), ("Ann hurt herself.", "Ann hurt himself.")]
    lines = (json.dumps({"sentence_good": good, "sentence_bad": bad}) for good, bad in pairs)
    (tmp_path / "blimp.jsonl").write_text("\n".join(lines))
    with pytest.warns(CausalWarning, match="1 skipped"):
        prompts = tasks.read_blimp(tmp_path / "blimp.jsonl", whole=True)
    assert (prompts.text, prompts.answer) == (["Ann hurt"], [" herself."])


def test_a_quote_swallows_no_rows(tmp_path):
    (tmp_path / "p.txt").write_text('text\n"Hello\nyou, there\nend"\n')
    assert Prompts.read(tmp_path / "p.txt").text == ['"Hello', "you, there", 'end"']
    (tmp_path / "p.tsv").write_text('text\tanswer\tfoil\n"Hi\t a\t b\nmid\t c\nend"\t d\t e\n')
    with pytest.raises(CausalError, match="row 2: a quote"):
        Prompts.read(tmp_path / "p.tsv")


def test_an_error_in_an_extra_column_is_only_data(tmp_path):
    pd.DataFrame({"text": ["Hi"], "note": ["#N/A"]}).to_excel(tmp_path / "p.xlsx", index=False)
    assert Prompts.read(tmp_path / "p.xlsx").data == {"note": ["#N/A"]}


@pytest.mark.parametrize(
    "cells, expected",
    [
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1", "1.0"], ["1", "1.0"]),
        (["01", "1"], ["01", "1"]),
        (["0", "-0"], ["0", "-0"]),
        (["9007199254740992", "9007199254740993", "0.5"], None),
        (["9007199254740992", "9007199254740993"], [2**53, 2**53 + 1]),
        (["0.50", "0.25", "0.50", "1"], [0.5, 0.25, 0.5, 1]),
    ],
)
def test_different_cells_of_a_data_column_stay_different(cells, expected, tmp_path):
    (tmp_path / "p.csv").write_text("text,label\n" + "".join(f"Hi,{cell}\n" for cell in cells))
    assert Prompts.read(tmp_path / "p.csv").data["label"] == (expected or cells)
