"""What one request may ask for. docs/serving.md states each of these."""

MOST_BODY_BYTES = 16 << 20
MOST_BODY_SECONDS = 60
MOST_VALUES, MOST_CONTAINERS = 1_000_000, 100_000  # in a body, since nothing else runs while it is parsed
MOST_SAMPLES = 32  # `n`
MOST_ANSWERS = 256  # `n` times the prompts
MOST_ALTERNATIVES = 20  # beside a token's logprob
MOST_LOGPROBS = 1_000_000  # with their alternatives, in a request with several answers or an echo
MOST_STOPS, LONGEST_STOP = 64, 256  # every token is searched for them, within the step
MOST_COUNTED_TOKENS = 250_000  # or the context, if that is longer
MOST_TEXTS = 2048  # to embed, or to rerank
MOST_RERANKED_CHARACTERS = 16 << 20  # of a query, counted once for each document
MOST_UNREAD_SECONDS = 120
