"""The colours of all figures, which remain distinguishable under colour blindness."""

SUPPORT_COLOR = "#0072b2"
QUERY_COLOR = "#999999"
PREDICTION_COLOR = "#009e73"
ERROR_COLOR = "#d55e00"
