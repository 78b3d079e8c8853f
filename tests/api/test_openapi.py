import re
from pathlib import Path
from typing import get_args

from openapi_spec_validator import OpenAPIV31SpecValidator

from turnout.api.dispatch import HANDLERS
from turnout.config.edits import Edit
from turnout.control import routes
from turnout.control.openapi import describe_api

MANUAL = (Path(__file__).parents[2] / "docs" / "api.md").read_text()


def test_the_description_is_valid_and_whole():
    described = describe_api()
    OpenAPIV31SpecValidator(described).validate()
    for route in routes.ALL:
        assert {"200", "403"} <= set(
            described["paths"][route.path][route.method.lower()]["responses"]
        )
    [name] = described["paths"]["/v1/profiles/export"]["get"]["parameters"]
    assert (name["name"], name["required"]) == ("name", True)
    assert "AddListFile" not in described["components"]["schemas"]

    del described["info"]["version"]
    assert not OpenAPIV31SpecValidator(described).is_valid()


def test_every_route_has_a_handler():
    assert [route.path for route in routes.ALL if route not in HANDLERS] == []


def test_the_manual_has_every_route_and_edit():
    table = MANUAL.partition("## Routes")[2].partition("\n## ")[0]
    listed = set(re.findall(r"`(GET|POST) ([\w./-]+)`", table))
    assert listed == {(r.method, r.path.removeprefix(routes.PREFIX)) for r in routes.ALL}
    assert [kind for kind in get_args(Edit) if f"`{kind.__name__}`" not in MANUAL] == []
