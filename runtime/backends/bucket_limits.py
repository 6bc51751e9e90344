"""The maximum bucket size, and the padding rule, for each kind of device."""

from mmedge.runtime.preprocessing.buckets import BucketLimit

# On a CPU, small buckets stay in cache. A text's padded length depends only on that text, so its
# summation order is batch-invariant: INT8 and BF16 rounding would amplify a last-bit difference.
HOST_BUCKET_LIMIT = BucketLimit(max_rows=256, max_tokens=1024, pad_multiple=8)
GPU_BUCKET_LIMIT = BucketLimit(max_rows=64, max_tokens=16384, is_coarse=True)
