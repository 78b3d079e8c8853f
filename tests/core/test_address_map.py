from ipaddress import ip_address, ip_network
from random import Random

import pytest

from turnout import Classifier, Facts, RuleSet, parse_rule
from turnout.core.address_map import spans_where


def some_networks(random, start, count):
    first = ip_address(start)
    return [
        ip_network((first + random.randrange(256), first.max_prefixlen - bits), strict=False)
        for bits in random.choices(range(7), k=count)
    ]


@pytest.mark.parametrize("start", ["0.0.0.0", "203.0.113.0", "255.255.255.0", "2001:db8::"])
def test_spans_agree_with_judging_each_address(start):
    addresses = [ip_address(start) + number for number in range(256)]
    for seed in range(20):
        random = Random(seed)
        holes = RuleSet(networks=some_networks(random, start, 4))
        sets = {
            "list:a": RuleSet(networks=some_networks(random, start, 12), exceptions=holes),
            "list:b": RuleSet(networks=some_networks(random, start, 12)),
        }
        conditions = [*sets, "list:a not list:b", *some_networks(random, start, 5)]
        for _edit in range(2):
            random.shuffle(conditions)
            texts = [f"{each} -> {random.choice(['direct', 'block'])}" for each in conditions]
            classifier = Classifier(list(map(parse_rule, texts)), "exclusive", sets)

            def is_direct(packed, classifier=classifier):
                facts = Facts(address=str(ip_address(packed)))
                return classifier.decide(facts).certain.action == "direct"

            spans = spans_where(is_direct, len(addresses[0].packed), classifier)
            edges = [edge for span in spans for edge in span]
            assert edges == sorted(set(edges))
            for address in addresses:
                is_inside = any(low <= int(address) < high for low, high in spans)
                assert is_inside == is_direct(address.packed)


def test_sets_indexed_apart_decide_as_merged_ones_do(monkeypatch):
    random = Random(1)
    names = [".".join(random.choices("abc", k=random.randint(1, 4))) for _ in range(300)]
    sets = {
        f"list:{number}": RuleSet(
            [(random.choice(["suffix", "full", "sub"]), name) for name in random.sample(names, 6)],
            some_networks(random, "203.0.113.0", 5) + some_networks(random, "2001:db8::", 5),
        )
        for number in range(6)
    }
    rules = [parse_rule(f"{name} -> block") for name in sets]
    merged = Classifier(rules, "exclusive", sets)
    monkeypatch.setattr("turnout.core.classifier.MIN_NAMES_APART", 1)
    monkeypatch.setattr("turnout.core.classifier.MIN_NETWORKS_APART", 1)
    apart = Classifier(rules, "exclusive", sets)
    addresses = [str(ip_address(s) + n) for s in ("203.0.113.0", "2001:db8::") for n in range(256)]
    flows = [Facts(name=name) for name in names] + [Facts(address=each) for each in addresses]
    flows += [Facts(name, address) for name, address in zip(names, addresses, strict=False)]
    assert list(map(apart.decide, flows)) == list(map(merged.decide, flows))
