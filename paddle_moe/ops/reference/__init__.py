"""Each op in plain NumPy and float64: slow, and written to be read. Arguments match the ops'.

Beside each reference are the cases that check the op against it, for `paddle-moe doctor` and
tools/gpu_check.py. Between them the cases reach every GPU kernel and tile shape. Nothing in this
package needs Paddle.
"""

from paddle_moe.ops.reference.attention_ops import *  # noqa: F403
from paddle_moe.ops.reference.dense import *  # noqa: F403
from paddle_moe.ops.reference.formats import *  # noqa: F403
from paddle_moe.ops.reference.groupwise import *  # noqa: F403
from paddle_moe.ops.reference.moe import *  # noqa: F403
from paddle_moe.ops.reference.recurrent import *  # noqa: F403
from paddle_moe.ops.reference.sampling import *  # noqa: F403
