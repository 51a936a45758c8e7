"""Reads the rows of a samples file: our own two forms, and LiveCodeBench's `{question_id, code_list}`."""

from evalplane.domain.errors import BadInput
from evalplane.domain.user_files import Row
from evalplane.grading.samples import SampleEntry, check_length, from_row


def entries_in(row: Row, *, sanitize: bool) -> list[SampleEntry]:
    where, fields = row
    if "question_id" in fields:
        fields = {"task_id": fields["question_id"], **fields}
    codes, replies = _texts(row, "code_list"), _texts(row, "output_list")
    if codes is None and replies is None:
        if "question_content" in fields and not fields.keys() & {"solution", "completion"}:
            raise BadInput(f'{where}: no "code_list" field. This looks like a dataset file.')
        return [from_row(Row(where, fields))]
    if "task_id" not in fields:
        raise BadInput(f'{where}: no "question_id" field. Samples are matched by it, and never by their place.')
    if codes is None and not sanitize:
        raise BadInput(f'{where}: no "code_list" field. To extract the code from "output_list", add --sanitize.')
    if not (texts := codes or replies) or codes == []:
        raise BadInput(f"{where}: the list of samples is empty. For an answer without code, give an empty string.")
    if replies and len(replies) == len(texts):
        texts = replies
    entries = []
    for place, text in enumerate(texts):
        # Upstream fills `output_list` with the code itself when it has no replies.
        is_code = codes is not None and (not sanitize or (text == codes[place] and "```" not in (text or "")))
        code = codes[place] or "" if codes and is_code else None
        entries.append(SampleEntry(where, fields["task_id"], text, is_completion=True, code=code))
    return entries


def _texts(row: Row, name: str) -> list[str | None] | None:
    if (texts := row.fields.get(name)) is None:
        return None
    if not (isinstance(texts, list) and all(isinstance(text, str | None) for text in texts)):
        raise BadInput(f'{row.where}: "{name}" should be a list of strings')
    for text in texts:
        check_length(row.where, name, text)
    return texts
