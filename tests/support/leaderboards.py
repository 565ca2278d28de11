"""Grid entries and readers that the reporting tests share."""

import json

FGSM = {"use": "fgsm", "eps": [0.01, 0.02]}
NEGATED_MODEL = {"use": "nets.py:linear", "gain": -1, "label": "negated"}
MARKUP_LABEL = '=1+1</script><img src=x onerror="window.ran=1">\\input{x}|[a](b)_&%'


def read_leaderboards(directory):
    document = json.loads((directory / "leaderboard.json").read_text())
    for board in document["boards"]:
        board["rows"] = [document["entries"][row["entry"]] | row for row in board["rows"]]
    return document["boards"]


def get_ranks(board):
    return [(row["model"], row["rank"]) for row in board["rows"]]
