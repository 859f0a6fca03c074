"""Random JSON Schemas, over all the keywords that the server says it enforces, and regexes."""

import random
from typing import Any

NAMES = ["a", "ba", "name", "é", 'q"', "a/b", "type", "$ref", "x y", "title"]
VALUES = [None, True, 0, -3, 2.5, "", "a", "ba\n", "日本", [1, "x"], {"k": [None]}]
FORMATS = ["date", "time", "date-time", "email", "ipv4", "ipv6", "uuid", "uri", "duration"]
PATTERNS = [
    r"^[a-f]{2,4}$",
    r"^\d{3}-\d{2}$",
    r"^.{1,5}$",
    r"^[^a-z]{3}$",
    r"^(é|ü+)\.x?$",
    r"^ab$|^[\^\]-]c$",
    r"^http:",
    r"\.py$",
    r"[A-C]{2}",
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
]


class Schemas:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def some(self, **keywords: Any) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if self.random.random() < 0.5}

    def number(self) -> dict[str, Any]:
        low = self.random.choice([-1000, -7.25, -1, 0, 0.001, 3, 99])
        high = low + self.random.choice([2.5, 10, 12345])
        kind = self.random.choice(["integer", "number"])
        if kind == "integer" and self.random.random() < 0.3:
            return {"type": kind, "multipleOf": self.random.choice([2, 7, 25])}
        bounds = self.some(minimum=low, maximum=high)
        return {"type": kind} | (bounds or self.some(exclusiveMinimum=low, exclusiveMaximum=high))

    def string(self) -> dict[str, Any]:
        lengths = self.some(
            minLength=self.random.randint(0, 3), maxLength=self.random.randint(3, 9)
        )
        return {"type": "string"} | self.random.choice(
            [
                lengths,
                {"format": self.random.choice(FORMATS)},
                {"pattern": self.random.choice(PATTERNS)},
                {"pattern": r"^[\w ]+$"} | lengths,
            ]
        )

    def leaf(self) -> dict[str, Any]:
        listed = self.random.sample(VALUES, 4)
        return self.random.choice(
            [
                self.number(),
                self.number(),
                self.string(),
                self.string(),
                {"type": ["boolean", "null"], "description": "Ignored.", "x-note": 1},
                {"type": ["string", "integer"], "maxLength": 2, "minimum": 5},
                {"enum": listed},
                {"type": "string", "enum": ["z", *listed]},
                {"const": listed[0]},
            ]
        )

    def array(self, depth: int) -> dict[str, Any]:
        if self.random.random() < 0.3:
            leading = [self.schema(depth), self.schema(depth)]
            return {"prefixItems": leading} | self.some(items=self.leaf(), minItems=2)
        counts = self.some(minItems=self.random.randint(0, 2), maxItems=3)
        return {"type": "array"} | counts | self.some(items=self.schema(depth))

    def object(self, depth: int) -> dict[str, Any]:
        if self.random.random() < 0.2:
            value = self.schema(depth)
            return {"type": "object", "minProperties": 1} | self.random.choice(
                [
                    {"additionalProperties": value, "maxProperties": 2},
                    {"patternProperties": {"^k[0-9]$": value}, "additionalProperties": False},
                    {"propertyNames": {"enum": ["u", "v"]}, "additionalProperties": value},
                ]
            )
        names = self.random.sample(NAMES, self.random.randint(1, 4))
        others = self.random.choice([False, True, self.leaf()])
        required = self.random.sample(names, self.random.randint(0, len(names)))
        if others is not False and self.random.random() < 0.3:
            required.append("unlisted")
        properties = {name: self.schema(depth) for name in names}
        schema = {"type": "object", "properties": properties, "required": required}
        return schema | self.some(additionalProperties=others, title="Ignored")

    def schema(self, depth: int) -> dict[str, Any]:
        if depth == 0:
            return self.leaf()
        match self.random.randrange(8):
            case 0 | 1:
                return self.object(depth - 1)
            case 2:
                return self.array(depth - 1)
            case 3:
                return {"anyOf": [self.schema(depth - 1), self.schema(depth - 1)]}
            case 4:
                return {"oneOf": [self.number(), self.object(depth - 1), self.string()]}
            case 5:
                return {"allOf": [{"$ref": "#/$defs/a%20tree", "description": "Ignored."}]}
            case _:
                return self.leaf()


def random_schema(seed: int) -> dict[str, Any]:
    schemas = Schemas(seed)
    children = {"type": "array", "items": {"$ref": "#/$defs/a%20tree"}, "maxItems": 2}
    tree = {"properties": {"v": schemas.leaf(), "kids": children}, "required": ["v"]}
    top = schemas.object(2) if seed % 2 else schemas.schema(2)
    return top | {"$defs": {"a tree": tree}}


def random_regex(seed: int) -> str:
    generator = random.Random(seed)
    counts = ["", "", "", "?", "?", "*", "+", "{2}", "{2,}", "{0,}", "{1,}", "{0,2}", "{1,3}"]

    def part(depth: int) -> str:
        if depth == 0 or generator.random() < 0.4:
            return generator.choice([*"abcdefé", "[g-i]", r"\."]) + generator.choice(counts)
        options = [sequence(depth - 1) for _ in range(generator.randint(1, 2))]
        return f"({'|'.join(options)}){generator.choice(counts)}"

    def sequence(depth: int) -> str:
        return "".join(part(depth) for _ in range(generator.randint(1, 2)))

    return sequence(2)
