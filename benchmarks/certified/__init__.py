"""Certified l2 accuracy of plain layers under lipreg's projection, against deel-torchlip's orthogonal layers."""
