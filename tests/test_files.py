"""Users' tables, as they really save them."""

import json

import openpyxl
import pandas as pd
import pytest

from causal import CausalError, Pairs, Prompts
from causal.cli import main
from causal.results.base import load_result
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
    import datasets

    book = openpyxl.Workbook()
    for row in [["A title"], [], HEADER, *ROWS]:
        book.active.append(row)
    book.create_sheet("notes").append(["nothing here"])
    book.save(tmp_path / "pairs.xlsx")
    for source in (tmp_path / "pairs.xlsx", FRAME, datasets.Dataset.from_pandas(FRAME)):
        assert rows_of(Pairs.read(source)) == ROWS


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


def test_command_line_patches_a_file(tmp_path, capsys):
    FRAME[:1].to_csv(tmp_path / "pairs.csv", index=False)
    given = ["patch", "--model", "gpt2", "--pairs", str(tmp_path / "pairs.csv"), "--layer", "9"]
    outputs = {"--plot": "heads.png", "--save": "heads.nc", "--checkpoint": "work"}
    assert (
        main(
            given
            + [word for flag, name in outputs.items() for word in (flag, str(tmp_path / name))]
        )
        == 0
    )
    assert load_result(tmp_path / "heads.nc").top(1)["head"][0] == 9
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")
    assert main([*given, "--site", "heads"]) == 2
    assert "Did you mean 'head'" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["Prompt\n\ntext\na cat\n", "text\na cat\ntext\n"])
def test_a_single_column_with_two_possible_headers_is_refused(content, tmp_path):
    (tmp_path / "words.csv").write_text(content)
    with pytest.raises(CausalError, match="row 3.*could be the header"):
        Prompts.read(tmp_path / "words.csv")
    assert Prompts.read(pd.DataFrame({"text": ["a", "text"]})).text == ["a", "text"]
