"""A flag that is given twice."""

import pytest
import typer.main

from mobilize.cli.main import program
from mobilize.errors import BadInputError
from tests.support.cli import mobilize

VERBS = typer.main.get_command(program()).commands


@pytest.mark.parametrize("verb", VERBS)
def test_no_flag_of_any_verb_drops_a_value(verb):
    for option in VERBS[verb].params:
        if option.param_type_name != "option" or option.multiple:
            continue
        first, last = option.opts[0], option.opts[-1]
        if not option.is_flag:
            words = [first, "1", last, "2"]
        elif option.secondary_opts:
            words = [first, option.secondary_opts[0]]
        else:
            continue
        with pytest.raises(BadInputError, match=f"{first}.*Leave"):
            VERBS[verb].make_context(verb, words)


def test_two_phones_are_refused_and_a_repeat_that_loses_nothing_is_not(tiny_model):
    run = mobilize("plan", tiny_model, "--ram", "4GB", "--ram=12GB")
    assert (run.returncode, run.stdout) == (2, "")
    assert run.stderr == "error: --ram takes one value, and was given 4GB and 12GB. Leave all but one out.\n"
    same = ["--ram", "4GB", "--ram", "4GB", "--json", "--json", "--ctx", "1k", "--ctx", "2k"]
    assert VERBS["plan"].make_context("plan", same).params["ram"] == "4GB"
