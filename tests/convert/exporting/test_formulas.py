"""What a rule's condition becomes in an export."""

from types import SimpleNamespace

from turnout import RuleSet, parse_rule
from turnout.convert.exporting.formulas import formula_of, kinds


def test_no_resolve_keeps_the_names_of_a_list():
    export = SimpleNamespace(sets={"list:x": RuleSet([("suffix", "a.example")], ["192.0.2.0/24"])})
    rule = parse_rule("list:x no-resolve")
    assert kinds(formula_of(rule, export, by_name=True)) == {"name"}
    assert kinds(formula_of(rule, export, by_name=False)) == {"name", "address"}
