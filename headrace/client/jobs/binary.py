"""Names a binary file by its first bytes, so that its refusal says what to do."""

import re
import zipfile
from typing import IO

from headrace.protocol.errors import InvalidRequestError

_HEAD_BYTES = 64
_SAVE_SHEET = "Save the sheet as CSV (UTF-8)."
_CONVERT = "Convert it to Parquet, CSV or JSON Lines."
_PARQUET = rb"PAR1\x15"  # with the first byte of Thrift's, since a text may begin with PAR1
_SIGNATURES = {
    _PARQUET: "It is Parquet. Read it with --format parquet.",
    rb"\xd0\xcf\x11\xe0": f"It is an Office 97-2003 file (.xls), or one with a password. {_SAVE_SHEET}",
    rb"\x1f\x8b": "It is compressed with gzip. Unpack it, or pipe it in with `gzip -dc`.",
    rb"\x28\xb5\x2f\xfd": "It is compressed with Zstandard. Unpack it, or pipe it in with `zstd -dc`.",
    rb"\xfd7zXZ\0": "It is compressed with xz. Unpack it, or pipe it in with `xz -dc`.",
    rb"BZh\d1AY&SY": "It is compressed with bzip2. Unpack it, or pipe it in with `bzip2 -dc`.",
    rb"ARROW1\0|\xff\xff\xff\xff": f"It is an Arrow (Feather) file. {_CONVERT}",
    rb"Obj\x01": f"It is an Avro file. {_CONVERT}",
    rb"SQLite format 3\0": f"It is an SQLite database. {_CONVERT}",
    rb"\x80[\x02-\x05]": f"It is a Python pickle. {_CONVERT}",
    rb"%PDF-\d": f"It is a PDF. {_CONVERT}",
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "It is UTF-32 text. Save it as UTF-8.",
    rb"\xff\xfe|\xfe\xff|\0?([\t-~]\0){4}": "It is UTF-16 text. Save it as UTF-8.",
}
_ZIP_MEMBERS = {
    "xl/workbook.xml": f"It is an Excel workbook (.xlsx). {_SAVE_SHEET}",
    "xl/workbook.bin": f"It is an Excel workbook (.xlsb). {_SAVE_SHEET}",
    "content.xml": f"It is an OpenDocument file (.ods). {_SAVE_SHEET}",
    "Index/Document.iwa": f"It is an Apple Numbers or Pages file. {_SAVE_SHEET}",
    "word/document.xml": "It is a Word document (.docx). Save it as plain text (UTF-8).",
}


def is_parquet(file: IO[bytes]) -> bool:
    return bool(re.match(_PARQUET, _head(file)))


def refuse_binary(file: IO[bytes]) -> None:
    head = _head(file)
    if head.startswith(b"PK\x03\x04"):
        raise InvalidRequestError(_describe_zip(file))
    for signature, message in _SIGNATURES.items():
        if re.match(signature, head):
            raise InvalidRequestError(message)


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(_HEAD_BYTES)


def _describe_zip(file: IO[bytes]) -> str:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return "It is a damaged ZIP archive or workbook."
    known = (message for member, message in _ZIP_MEMBERS.items() if member in members)
    return next(known, "It is a ZIP archive. Unpack it.")
