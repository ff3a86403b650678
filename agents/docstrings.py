"""A docstring, read as a tool's description and a note on each argument."""

import re

_HEADING = r"(?:Args|Arguments|Parameters|Params|Other Parameters)"
# The parser would give the other sections back in its own words, and it drops those that it doesn't know.
_ARGUMENT_SECTIONS = re.compile(
    rf"""
      ^{_HEADING}:[ ]*\n (?:[ ].*\n|\n)*                          # Google's: the indented lines
    | ^{_HEADING}[ ]*\n-+[ ]*\n (?:(?!.+\n-{{3,}}[ ]*\n).*\n)*    # NumPy's: up to the next heading
    | ^[:@](?:param|parameter|arg|argument|key|keyword|type)[ ].*\n (?:[ ].*\n)*  # Sphinx's and Epydoc's
    """,
    re.MULTILINE | re.VERBOSE,
)


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description is all of the text apart from its section of arguments."""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    notes = {
        param.arg_name: " ".join(param.description.split())
        for param in docstring_parser.parse(text).params
        if param.description
    }
    return (_ARGUMENT_SECTIONS.sub("", text + "\n").strip() if notes else text), notes
