"""Fine-tuning a model that reads whole texts: a classifier from labels, or embeddings from pairs."""
