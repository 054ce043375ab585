"""qparity.check, with no option. Its first finding counts."""

from tool import Answer, Build

import qparity


def compare(build: Build) -> dict[str, Answer]:
    result = qparity.check(**build())
    if first := result.first:
        return {"qparity": Answer("diverge", first.layer, first.cause, str(result))}
    return {"qparity": Answer("agree" if result else "inconclusive", detail=str(result))}
