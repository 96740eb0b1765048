# The LoRA recipe of InternVL's authors, for train_internvl.py.
lora_rank: 16
lora_alpha: 32
lora_dropout: 0.05
lr: 4e-5
epochs: 1
