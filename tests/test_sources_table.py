"""Each cell of the table in docs/sources.md says what the settings reader of that source does."""

import re
from pathlib import Path

import pytest

from tests.support.cases import CONVERTIBLE, case
from tests.support.recipes import LLAMA, RECIPES, as_a_dumped_config, as_megatron_lm, as_nemo_1
from unshard.errors import Refusal
from unshard.families.choice import choose, families

PAGE = (Path(__file__).parents[1] / "docs" / "sources.md").read_text()
ROWS = re.findall(r"^\| `(\w+)` \|(.*)\|$", PAGE, re.MULTILINE)
TABLE = {name: [cell.strip() for cell in cells.split("|")] for name, cells in ROWS}


def gives(spelling, architecture):
    try:
        settings, model, named_class = spelling(LLAMA | RECIPES[architecture])
        settings.finish()
        return choose(
            model, named_class, splits_like_qwen=lambda _: "Qwen" in architecture
        ).architecture
    except Refusal as refusal:
        return str(refusal)


def test_every_class_has_one_row():
    assert sorted(name for name, _ in ROWS) == sorted(family.architecture for family in families())


@pytest.mark.parametrize("architecture", TABLE)
@pytest.mark.parametrize(
    ("column", "spelling"), [(-4, as_nemo_1), (-3, as_megatron_lm), (-2, as_a_dumped_config)]
)
def test_a_cell_of_megatron(architecture, column, spelling):
    found = gives(spelling, architecture)
    assert (found == architecture) == (TABLE[architecture][column] == "yes"), found


def test_the_column_of_t5x():
    recorded = {case(n).facts["hf_architecture"] for n in CONVERTIBLE if n.startswith("t5x")}
    assert {name for name, cells in TABLE.items() if cells[-1] == "yes"} == recorded
