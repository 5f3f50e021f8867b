"""Random text files with the irregularities of real ones, at any line."""

from compression import bz2, gzip

LABEL_GENERATORS = [
    lambda rng, i: rng.choice(["north", "south", "east", " west ", "", "NA"]),
    lambda rng, i: rng.choice(["Zoë", "Zoe\u0308", "a b", "c\u00a0d", "'=x", '"q,;\t|"']),
    lambda rng, i: rng.choice(['"two\nlines"', "one line"]),
    lambda rng, i: str(rng.randrange(-3, 40)),
    lambda rng, i: rng.choice([f"{rng.randrange(9)}.0", ""]),
    lambda rng, i: str(7 * i),
    lambda rng, i: f"id {i}",
    lambda rng, i: f"group {i // 50}" if i % 50 == 0 else "",
]
ODD_LABELS = ["01", "x", "3.0", "", "NA", "9" * 30, "a\u00a0b", "c d", "id\u00a07", "Notes: none"]
WEIGHT_GENERATORS = [
    lambda rng: str(rng.randrange(1000)),
    lambda rng: repr(rng.random()),
    lambda rng: f"{rng.randrange(1, 999)}.{rng.randrange(1000):03}",
    lambda rng: f'"{rng.randrange(1, 999)},{rng.randrange(1000):03}"',
    lambda rng: f"{rng.random():.2f}%",
]
ODD_WEIGHTS = ["", "-1", "x", "-", "<5", "12 p", "1.5", '"1,5"', "1 234", "1e999", "7", "0.500"]
FOOTERS = [
    ["Source: the census"],
    ["", "These figures are rounded to the nearest ten."],
    ["", "north"],
    ["end"],
]
OPTIONS = [
    {"na_values": ["NA"]},
    {"marks": {"-": 0, "<5": 2, "": 1, "x": 0}},
    {"flags": ["p"]},
    {"decimal": ","},
    {"decimal": "."},
    {"blanks": "repeat"},
    {"blanks": "missing"},
    {"blanks": "skip"},
    {"row_id": "row"},
    {"totals": "drop"},
]


def generate_lines(rng, names, generators, delimiter):
    """Return a file's lines. Most have enough rows for the excerpt to omit some."""
    row_count = rng.choice([1, 30, 1500, 2000, 2000])
    rows = [[generate(rng, i) for generate in generators] for i in range(row_count)]
    for _ in range(rng.choice([0, 0, 1, 2])):
        column = rng.randrange(len(names))
        rng.choice(rows)[column] = rng.choice(ODD_WEIGHTS if names[column] == "p" else ODD_LABELS)
    lines = [delimiter.join(cells) for cells in [names, *rows]]
    empty_row = delimiter * (len(names) - 1)
    odd_lines = [
        [""],
        [empty_row],
        [empty_row] * 700,
        [lines[0]],
        ["", delimiter.join(f"Heading {c}" for c in "ABCDEF"[: len(names)])],
        [f"{lines[1]}{delimiter}extra"],
        [lines[1] + delimiter],
        ["short"],
        ['"unclosed'],
    ]
    if rng.random() < 0.4:
        index = rng.randrange(1, len(lines) + 1)
        lines[index:index] = rng.choice(odd_lines)
    if rng.random() < 0.3:
        total = delimiter.join(["Total", *"99999"[: len(names) - 1]])
        lines += rng.choice([*FOOTERS, [total], [empty_row] * 700, [rng.choice(rows)[0]]])
    return rng.choice([[], [], ["Table 1: a title", ""]]) + lines


def write_messy_source(rng, directory):
    """Write one or more files into `directory`, and return the source and the arguments."""
    names = [*"abc"[: rng.randint(1, 3)]]
    generators = [rng.choice(LABEL_GENERATORS) for _ in names]
    arguments = {"weight": None}
    if rng.random() < 0.2:
        arguments["variables"] = names[-1:]
    if (layout := rng.random()) < 0.7:
        generate_weight = rng.choice(WEIGHT_GENERATORS)
        weight_names = ["p"] if layout < 0.6 else ["2020", "2021"]
        arguments |= {"weight": "p"} if layout < 0.6 else {"across": {"year": weight_names}}
        names += weight_names
        generators += [lambda rng, i: generate_weight(rng)] * len(weight_names)
    if rng.random() < 0.15:
        names, generators = ["", *names], [lambda rng, i: str(i + (i > last)), *generators]
        last = rng.choice([10**6, 10**6, 900])
    for options in rng.sample(OPTIONS, rng.choice([0, 1, 1, 2])):
        is_weighted = layout < 0.7
        arguments |= (
            options if is_weighted or not options.keys() & {"marks", "flags", "decimal"} else {}
        )
    if rng.random() < 0.15:
        arguments[rng.choice(["header_line", "first_line", "last_line"])] = rng.choice([1, 3, 900])
    if (encoding := rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])) == "utf-16":
        arguments["encoding"] = encoding
    delimiter, newline = rng.choice(",,;\t|"), rng.choice(["\n", "\n", "\r\n"])
    suffix, compress = rng.choice(
        [("", bytes)] * 4 + [(".gz", gzip.compress), (".bz2", bz2.compress)]
    )
    parts = rng.choice([[""]] * 5 + [["1", "2"], ["k=1", "k=02", "k=3"]])
    for part in parts:
        (directory / part).mkdir(exist_ok=True)
        text = newline.join(generate_lines(rng, names, generators, delimiter)) + newline
        (path := directory / part / f"table.csv{suffix}").write_bytes(
            compress(text.encode(encoding))
        )
    return directory if parts[0] else path, arguments
