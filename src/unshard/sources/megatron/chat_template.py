"""NeMo's chat template for sentencepiece, a format string for each role, restated in Jinja."""

import json
import re
from typing import Any

from unshard.sources.settings import Settings, section

_FIELDS = {"content": "message['content']"} | {
    f"{role}_id": f"{role}_token" for role in ("bos", "eos", "pad", "unk", "sep", "cls")
}


def read(settings: Settings, key: str = "tokenizer.chat_template") -> str | None:
    template: Any = settings.peek(key)
    if not isinstance(template, dict):
        return settings.text(key)

    def restate(text: object) -> str:
        parts = re.split(r"\{_(\w+)_\}", str(text or ""))
        for field in set(parts[1::2]) - _FIELDS.keys():
            settings.refuse(f"{key} has the field {{_{field}_}}, which is not known.")
        terms = (_FIELDS.get(p, "''") if i % 2 else _literal(p) for i, p in enumerate(parts) if p)
        return "".join(f"{{{{ {term} }}}}" for term in terms)

    turns = "".join(
        f"{{% elif message['role'] == {_literal(role)} %}}{restate(text)}"
        for role, text in section(template.get("roles") or {}, f"{key}.roles").items()
    )
    return (
        f"{restate(template.get('prefix'))}{{% for message in messages %}}{{% if false %}}{turns}"
        "{% else %}{{ raise_exception('Unknown role: ' + message['role']) }}{% endif %}{% endfor %}"
    )


def _literal(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False)
