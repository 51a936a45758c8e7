"""One-line notices about slow steps. The command line decides where they go."""

import logging

notify = logging.getLogger("evalplane").info
