"""What detection and segmentation share: their model is a backbone under MMDetection's or MMSegmentation's heads."""
