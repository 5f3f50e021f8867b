"""Heading rows below the header are never read as records."""

import random

import pytest

from relcomp.errors import InputError
from tests.io.readers.helpers import read_cells, read_with_advice

ANSWERS = ["yes", "no", "no", "yes", "no", "no"]
EXPECTED_COUNTS = {("yes",): 2, ("no",): 4}
DATED_ROW = "2025-05-0{i} 10:00:00,R{i}x,{answer},{i}0"
EXPORTS = {
    "questions and identifiers": (
        "EndDate,ResponseId,Q1,Q2\nEnd Date,Response ID,Do you rent,Rooms in 2020\n"
        '"{""id"":""end""}","{""id"":""record""}","{""id"":""QID1""}","{""id"":""QID2""}"\n',
        DATED_ROW,
    ),
    "descriptions with digits": ("V1,V2,Q1,Q2\nDay 1,Key 2,Item 3,Item 4\n", DATED_ROW),
    "tags": ("date,id,Q1,size\n#date,#meta+id,#indicator,#size+num\n", DATED_ROW),
    "one question": ("Q1\nDo you rent?\n", "{answer}"),
    "only text": ("Q1,Q2\nRents the home,Owns a bicycle\n", "{answer},{answer}"),
    "repeated names": ("First,LastName,Q1\nFirst,Last name,Rents\n", "a{i}x,b{i}x,{answer}"),
    "a question that is a number": (
        "EndDate,ResponseId,Q1,Q2\nEnd Date,Response ID,Do you rent?,2020\n",
        DATED_ROW,
    ),
    "records that are fuller than the header": (
        "id,day,Q1,Travel,,\n,,Response,Bus,Train,Car\n",
        "10{i},2025-05-0{i},{answer},Bus,Train,{car}",
    ),
    "options of a question": (
        "id,day,Q1,Travel,\n,,Response,Bus,Train\n",
        "10{i},2025-05-0{i},{answer},{bus},{train}",
    ),
}


@pytest.mark.parametrize("case", EXPORTS)
def test_advice_skips_every_subheading(write_file, case):
    headings, row_format = EXPORTS[case]
    rows = [
        row_format.format(
            i=i, answer=answer, bus="Bus" * (i % 2), car="Car" * (i > 1), train="Train" * (i > 3)
        )
        for i, answer in enumerate(ANSWERS, 1)
    ]
    path = write_file(headings + "\n".join(rows))
    assert read_with_advice(path, variables=["Q1"], weight=None) == EXPECTED_COUNTS


def test_advice_skips_every_subheading_above_weights(write_file):
    path = write_file('Q1,w\nRents,Weight\n"{""a"":1}","{""b"":2}"\nyes,2\nno,1\nno,3\n')
    with pytest.raises(InputError, match="first_line=4 if lines 2 to 3 hold"):
        read_cells(path, weight="w")


def test_first_line_keeps_a_record_that_is_like_a_subheading(write_file):
    path = write_file("name,age\nAnn,refused\nBob,30\nCy,41\nDi,52\n")
    with pytest.raises(InputError, match="first_line=2 if it is data"):
        read_cells(path, weight=None)
    assert len(read_cells(path, weight=None, first_line=2)) == 4


@pytest.mark.parametrize(
    "text",
    [
        "month,change,growth\nJan,,\nFeb,3,4\nMar,4,6\nApr,5,7",
        "Q1,Q2\nNot sure,Not sure\nyes,no\nno,no\nyes,yes",
        "name,link\nAnn,example.org/a?b=c\nBob,example.org\nCy,example.org\nDi,example.org",
    ],
)
def test_unusual_first_record_is_data(write_file, text):
    assert sum(read_cells(write_file(text), weight=None).values()) == 4


def test_text_that_recurs_far_below_is_data(write_file):
    rows = ["first,refused", *(f"r{i}x,{i}" for i in range(500)), "last,refused"]
    assert len(read_cells(write_file("\n".join(["id,age", *rows])), weight=None)) == len(rows)


def test_ordinary_records_are_not_subheadings(write_file):
    generator = random.Random(1)
    labels = ["North", "Far West", "South", "Inner East Side", "?", "Coast", "Hills", "Plain"]
    for _ in range(60):
        rows = [
            f"{generator.choice(labels)},{generator.choice(labels).lower()},{generator.randrange(9)}"
            for _ in range(generator.randint(2, 12))
        ]
        path = write_file("\n".join(["home,work,size", *rows]))
        assert sum(read_cells(path, weight=None).values()) == len(rows)


@pytest.mark.parametrize("second_line", ['"Age",', "Age,,", "Age"])
def test_line_below_crosstab_headings_names_the_rows(write_file, second_line):
    path = write_file(f"Region,East,West\n{second_line}\n0,1,2\n1,3,4\n\nSource: a census\n")
    expected = {(0, "East"): 1, (0, "West"): 2, (1, "East"): 3, (1, "West"): 4}
    assert read_cells(path, ["Age"], across="region") == expected
    with pytest.raises(InputError, match=r"variables=\['Age'\]"):
        read_cells(path, ["Region"], across="region")
    assert read_cells(path, ["Region"], across="area", first_line=3) == expected


def test_first_row_of_empty_weights_can_be_data(write_file):
    path = write_file("area,f,m\nx,,\ny,1,2\n")
    with pytest.raises(InputError, match=r"marks=\{'': 0\}"):
        read_cells(path, ["area"], across="sex")
    assert len(read_cells(path, ["area"], across="sex", marks={"": 0})) == 4


def test_section_captions_do_not_name_the_rows(write_file):
    path = write_file("age,f,m\nNorth,,\nold,1,2\nSouth,,\nold,3,4\n")
    with pytest.raises(InputError, match=r"no column 'North'"):
        read_cells(path, ["North"], across="sex")
