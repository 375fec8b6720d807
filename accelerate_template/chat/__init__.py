"""Chats and pairs as tokens, and a pretrained language model on them. Only the finetune task uses this."""
