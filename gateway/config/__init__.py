"""Settings: flags beat TIDEMILL_* variables, which beat the config file."""
