"""The ops of MXNet 1.9 that opreg lacks, so that an error can tell them from misspellings."""

import fnmatch

_PATTERNS = """
    BilinearSampler CTCLoss Correlation GridGenerator IdentityAttachKLSparseReg RNN ROIPooling
    SVMOutput SpatialTransformer col2im ctc_loss fill_element_0index histogram im2col khatri_rao
    ravel_multi_index unravel_index rnn_param_concat cond foreach while_loop CachedOp
    slice_assign slice_assign_scalar crop_assign crop_assign_scalar scatter_set_nd
    linalg_det linalg_extract* linalg_gelqf linalg_gemm linalg_inverse linalg_make* linalg_potr[fi]
    linalg_slogdet linalg_sumlogdiag linalg_syevd linalg_syrk linalg_tr[ms]m
    random_*_like random_*negative_binomial random_pdf_* sample_*negative_binomial
    sample_exponential sample_gamma sample_normal sample_poisson sample_uniform
    sample_unique_zipfian image_* np_* npi_* npx_* sg_mkldnn_*
    contrib_*DeformableConvolution contrib_*PSROIPooling contrib_*Proposal contrib_*ROIAlign
    contrib_CTCLoss contrib_MultiBox* contrib_allclose contrib_arange_like contrib_boolean_mask
    contrib_bipartite_matching contrib_box_* contrib_calibrate_entropy contrib_count_sketch
    contrib_ctc_loss contrib_dgl_* contrib_div_sqrt_dim contrib_edge_id contrib_fft contrib_ifft
    contrib_gradientmultiplier contrib_hawkesll contrib_index_array contrib_index_copy
    contrib_interleaved_matmul_* contrib_*quantize* contrib_round_ste contrib_sign_ste
    contrib_cond contrib_foreach contrib_while_loop grad_add zeros_without_dtype imdecode
    onehot_encode
"""
_ELSEWHERE = {
    "Custom": "Custom exists once mx.operator.register has been given a class",
    "reset_arrays": "reset_arrays has no result, so it is only a function of nd",
}


def why_absent(name: str) -> str:
    """What to say of a name that no op has; nothing, unless MXNet has such an op."""
    known = any(fnmatch.fnmatchcase(name.lstrip("_"), each) for each in _PATTERNS.split())
    return _ELSEWHERE.get(name, "MXNet has that op, but opreg does not implement it" * known)
