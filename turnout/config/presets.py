"""The user's own presets: each names the categories of applications that take the tunnel."""

from turnout.config.reader import Reader, suggestion
from turnout.config.tree import Value

CATEGORIES = (
    *("browser", "messaging", "email", "office", "development", "media", "graphics", "game"),
    *("file-sharing", "network", "system", "other"),
)


def parse_category(text: str) -> str:
    word = text.strip().lower()
    for spelling in (word, word.removesuffix("s")):
        if spelling in CATEGORIES:
            return spelling
    raise ValueError(f"must be one of {', '.join(CATEGORIES)}{suggestion(word, CATEGORIES)}")


def read_presets(reader: Reader, value: Value | None) -> dict[str, tuple[str, ...]]:
    presets = {}
    for name, listed in reader.mapping(value, "presets").items():
        if listed.null or not listed.data:
            reader.note(listed.key_line, f"presets.{name} needs categories, such as [browser]")
        presets[name] = reader.each(listed, f"presets.{name}", parse_category)
    return presets
