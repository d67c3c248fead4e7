"""The gate that every effect passes: policy, then approval, then the journal, then the send."""
