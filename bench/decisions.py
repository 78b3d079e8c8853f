"""The mean time of one decision, measured natively."""

import argparse
import json
from random import Random
from statistics import median
from time import perf_counter, perf_counter_ns

from bench.rules import some_names, some_networks
from turnout import UNKNOWN, Classifier, Facts, RuleSet, load_geosite, parse_rule
from turnout.core.addresses import pack
from turnout.core.regexes import RegexSet
from turnout.ext.decision_timer import mean_nanoseconds
from turnout.lists.geodata import geosite_categories, geosite_entries
from turnout.lists.model import ListError

RULES = 10_000
FLOWS = 50_000
LARGE_NAMES, LARGE_PREFIXES, LARGE_REGEXES = 1_000_000, 200_000, 150
ACTIONS = ("direct", "tunnel", "block")


def some_name(random: Random) -> str:
    label = "".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=random.randint(6, 14)))
    return f"{label}.{random.choice(('com', 'net', 'org', 'example'))}"


def some_network(random: Random) -> str:
    """The start of an address: one more number ends it."""
    if random.random() < 0.25:
        return f"2001:db8:{random.randrange(1, 65536):x}::"
    return f"{random.randint(11, 99)}.{random.randrange(256)}.{random.randrange(256)}."


def some_rules(random: Random) -> tuple[list[str], list[str], list[str]]:
    """The conditions, and the names and networks that they mention."""
    conditions, names, networks = [], [], []
    for _ in range(RULES):
        if random.random() < 0.3:
            networks.append(start := some_network(random))
            condition = f"{start}0/{48 if ':' in start else 24}"
        else:
            names.append(name := some_name(random))
            condition = random.choices(("", "full:", "sub:", "keyword:"), (85, 8, 5, 2))[0] + name
        conditions.append(condition + random.choices(("", " port:443", " udp"), (80, 15, 5))[0])
    return conditions, names, networks


def large_sets(random: Random, names: list[str], networks: list[str]) -> dict[str, RuleSet]:
    """Adds what the sets hold to `names` and `networks`."""
    listed, prefixes = some_names(random, LARGE_NAMES), some_networks(random, LARGE_PREFIXES)
    names += listed
    networks += (prefix.partition("/")[0].removesuffix("0") for prefix in prefixes)
    patterns = (rf"^cdn\d+\.{name}$" for name in some_names(random, LARGE_REGEXES))
    return {
        "list:names": RuleSet(("suffix", name) for name in listed),
        "list:prefixes": RuleSet(networks=prefixes),
        "list:regexes": RuleSet(("regexp", pattern) for pattern in patterns),
    }


def measure(geosite: str | None, large: bool) -> dict[str, float]:
    random = Random(1)
    conditions, names, networks = some_rules(random)
    sets = large_sets(random, names, networks) if large else {}
    if geosite:
        for code in geosite_categories(geosite):
            sets[f"geosite:{code}"] = load_geosite(geosite, code)
            entries = geosite_entries(geosite, code)
            names += [value for kind, value in entries if kind in ("suffix", "full")]
    conditions += sets
    random.shuffle(conditions)
    rules = [parse_rule(f"{condition} -> {random.choice(ACTIONS)}") for condition in conditions]
    start = perf_counter()
    classifier = Classifier(rules, "exclusive", sets)
    figures = {"rules": len(rules), "sets": len(sets), "set entries": sum(map(len, sets.values()))}
    figures["compile, ms"] = round((perf_counter() - start) * 1000)
    if large:
        figures["the million names, MB"] = round(len(sets["list:names"].to_bytes()) / 1e6, 1)

    # Half of the names, and half of the addresses, are ones that a rule or set mentions.
    destinations = [
        (
            random.choice(("", "www.")) + random.choice((random.choice(names), some_name(random))),
            random.choice((random.choice(networks), some_network(random))) + "7",
        )
        for _ in range(FLOWS)
    ]
    cases = {
        "name and address": [Facts(name, address, 443, "tcp") for name, address in destinations],
        "name only": [Facts(name, UNKNOWN, 443, "tcp", by_name=True) for name, _ in destinations],
        "address only": [Facts(UNKNOWN, address, 443, "tcp") for _, address in destinations],
    }
    for case, flows in cases.items():
        runs = [mean_nanoseconds(classifier.native, flows, 4) for _ in range(5)]
        figures[f"{case}, ns"] = round(median(runs))

    patterns = list({pattern: None for members in sets.values() for pattern in members.regexes})
    if patterns:
        regexes = RegexSet(patterns)
        began = perf_counter_ns()
        for name, _ in destinations:
            regexes.matches(name)
        figures[f"{len(patterns)} regexes, ns"] = round((perf_counter_ns() - began) / FLOWS)
    return figures


def compare_with_pytricia() -> dict[str, float]:
    """Looks up the same addresses among the same IPv4 prefixes, with both called from Python."""
    from pytricia import PyTricia  # only this comparison needs it

    random = Random(1)
    prefixes = [each for each in some_networks(random, LARGE_PREFIXES) if ":" not in each]
    listed = [pack(each.partition("/")[0]) for each in random.choices(prefixes, k=FLOWS // 2)]
    addresses = listed + [random.randbytes(4) for _ in listed]
    random.shuffle(addresses)
    ours, theirs = RuleSet(networks=prefixes).tree, PyTricia(32)
    for prefix in prefixes:
        theirs[prefix] = True
    figures: dict[str, float] = {"prefixes": len(prefixes)}
    for label, look_up in (("radix tree", ours.entries), ("pytricia", theirs.get)):
        runs = []
        for _ in range(5):
            began = perf_counter_ns()
            for address in addresses:
                look_up(address)
            runs.append((perf_counter_ns() - began) / len(addresses))
        figures[f"{label}, ns"] = round(median(runs))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.decisions", description=__doc__)
    parser.add_argument("--geosite", metavar="FILE", help="add a rule for each of its categories")
    parser.add_argument("--large", action="store_true", help="add a million names and more")
    parser.add_argument(
        "--pytricia", action="store_true", help="add it as the baseline for prefixes"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments = parser.parse_args()
    try:
        figures = measure(arguments.geosite, arguments.large)
    except ListError as error:
        parser.error(str(error))
    if arguments.pytricia:
        figures |= compare_with_pytricia()
    table = "\n".join(f"{label:<24}{value:>10,}" for label, value in figures.items())
    print(json.dumps(figures) if arguments.json else table)


if __name__ == "__main__":
    main()
