"""Importing this tells transformers and torch about our checkpoints, models and modules."""

from torch.nn.modules.module import register_module_module_registration_hook

from . import chatglm
from .loading import equip  # noqa: F401
from .nn.cache_argument import keep_old_name_quiet
from .quantize.peft_layers import adapt_wrapper

keep_old_name_quiet()
chatglm.register()
register_module_module_registration_hook(adapt_wrapper)
