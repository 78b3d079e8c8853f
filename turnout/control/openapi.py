"""The table of routes, as an OpenAPI 3.1 description."""

from typing import Any

import msgspec

from turnout import __version__
from turnout.control import routes
from turnout.control.messages import MAX_REQUEST_BYTES, Event, Problem
from turnout.control.routes import Document, EventStream, Nothing, Route

Json = dict[str, Any]

_JSON = "application/json"
_SCHEMA = "#/components/schemas/{name}"
_MEDIA_TYPES: dict[Route[Any, Any], str] = {
    routes.OPENAPI: _JSON,
    routes.APP_ICON: "image/*",
    routes.METRICS: "text/plain",
}
_ERRORS = {
    "400": "Bad input, or a configuration that is not valid",
    "401": "The web listener was given no valid token",
    "403": "This user, origin or host may not make the call",
    "409": "The configuration no longer has the revision that was given",
    "413": f"The body has more than {MAX_REQUEST_BYTES} bytes",
    "500": "The request was valid, but could not be carried out",
}
_ONLY_FOR_BODIES = ("409", "413")
_ABOUT = (
    "Served on the Unix socket `control.sock` in the state folder, where the kernel names the "
    "caller and no token is needed, and on the web app's loopback listener, which needs one."
)


def describe_api() -> Json:
    named = [Problem, Event, *(kind for route in routes.ALL for kind in (route.takes, route.gives))]
    kinds = [kind for kind in dict.fromkeys(named) if kind not in (Document, EventStream)]
    found, components = msgspec.json.schema_components(kinds, ref_template=_SCHEMA)
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, Json] = {}
    for route in routes.ALL:
        operation = _operation(route, schemas, components)
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    problem = {_JSON: {"schema": schemas[Problem]}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Turnout control API", "version": __version__, "description": _ABOUT},
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {
                f"Error{status}": {"description": text, "content": problem}
                for status, text in _ERRORS.items()
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route[Any, Any], schemas: dict[Any, Json], components: Json) -> Json:
    words = route.path.removeprefix(routes.PREFIX).removesuffix(".json").replace("-", "/")
    errors = [code for code in _ERRORS if route.method == "POST" or code not in _ONLY_FOR_BODIES]
    operation: Json = {
        "operationId": route.method.lower() + "".join(map(str.title, words.split("/"))),
        "summary": route.summary,
        "responses": {
            "200": {"description": "Success", "content": _reply(route, schemas)},
            **{code: {"$ref": f"#/components/responses/Error{code}"} for code in errors},
        },
    }
    if not route.for_browsers:
        operation["description"] = "Not offered on the web listener."
    if route.takes is Nothing:
        return operation
    if route.method == "POST":
        body = {_JSON: {"schema": schemas[route.takes]}}
        return operation | {"requestBody": {"required": True, "content": body}}
    query = components[schemas[route.takes]["$ref"].rpartition("/")[2]]
    operation["parameters"] = [
        {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
        for name, schema in query["properties"].items()
    ]
    return operation


def _reply(route: Route[Any, Any], schemas: dict[Any, Json]) -> Json:
    if route.gives is Document:
        return {_MEDIA_TYPES.get(route, "*/*"): {}}
    if route.gives is EventStream:  # OpenAPI 3.1 has no word for one item of a stream
        return {"text/event-stream": {"schema": {"type": "string"}, "x-data": schemas[Event]}}
    return {_JSON: {"schema": schemas[route.gives]}}
