"""Family wrappers: noisy, shifted, cross-domain, online, semi-supervised, active and generative forms of any family.

Each wrapper is a subclass of `base.FamilyWrapper`. `chain.apply_wrappers` builds a chain of them from options.
"""
