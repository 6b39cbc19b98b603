from .core.errors import InputError as InputError
from .core.errors import NotConverged as NotConverged
from .core.errors import QroverError as QroverError
from .core.estimate import Estimate as Estimate
from .core.progress import Progress as Progress
from .policy.base import Policy as Policy

__version__: str
