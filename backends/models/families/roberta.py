"""RoBERTa differs from XLM-RoBERTa only in its tokenizer."""

from backends.models.families import xlm_roberta

FAMILY = xlm_roberta.FAMILY
