"""The constants and dtypes that the array API standard names."""

import math

from einloom._storage import dtypes

e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
newaxis = None

bool = dtypes.BOOL
int8, int16, int32, int64 = dtypes.INT8, dtypes.INT16, dtypes.INT32, dtypes.INT64
uint8, uint16, uint32, uint64 = dtypes.UINT8, dtypes.UINT16, dtypes.UINT32, dtypes.UINT64
float16, bfloat16, float32, float64 = dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.FLOAT64
