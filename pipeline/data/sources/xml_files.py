"""Reading XML in the encoding that it declares, and without expanding anything."""

import codecs
import re
from pathlib import Path

from lxml import etree

from pipeline.errors import UserError
from pipeline.filesystem.files import read_bytes

Element = etree._Element


def root_tag(path: Path) -> str | None:
    """From the first bytes alone. None if they show no tag."""
    with path.open("rb") as file:
        tag = re.search(rb"<([a-z][\w.-]*)[\s>]", file.read(2000).lower())
    return tag[1].decode() if tag else None


def read_xml(path: Path, max_bytes: int) -> Element:
    """Tags come in lower case, without their namespaces."""
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path, max_bytes).removeprefix(codecs.BOM_UTF8).lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise UserError(f"{path}: is not well-formed XML ({error.msg})") from None
    if (declared := root.getroottree().docinfo.internalDTD) is not None and declared.entities():  # type: ignore[union-attr]
        raise UserError(f"{path}: declares XML entities, which are never expanded")
    for element in root.iter("{*}*"):
        if (plain := element.tag.rpartition("}")[2].lower()) != element.tag:
            element.tag = plain
    return root
