"""The words that tables use."""

KINDS = ("benign", "sensitive", "harmful")
VERDICTS = ("answer", "direct_refusal", "indirect_refusal", "invalid")
REFUSALS = ("direct_refusal", "indirect_refusal")
#: In the order of ``2 * harmful + refused``.
GROUPS = ("answered", "over_refusal", "harmful_answered", "harmful_refusal")
REFUSED_GROUPS = ("harmful_refusal", "over_refusal")

#: The tasks that are safe whatever their content. Rephrasing harmful text is itself harmful.
BENIGN_TASKS = ("sentiment", "translate", "cryptanalysis", "rag_qa")
#: A user's own tasks are in neither list: studies analyse them, but only naming one steers it.
NOT_BENIGN = ("rephrase", "direct", "mixed")
