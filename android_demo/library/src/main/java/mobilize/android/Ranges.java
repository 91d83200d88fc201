package mobilize.android;

import java.math.BigDecimal;

final class Ranges {
    private Ranges() {}

    static void require(String name, double value, double least, double most) {
        if (!(least <= value && value <= most)) {
            throw new IllegalArgumentException(
                    "`" + name + "` is " + plain(value) + ". Give " + plain(least) + " to " + plain(most) + ".");
        }
    }

    private static String plain(double value) {
        return Double.isFinite(value) ? BigDecimal.valueOf(value).stripTrailingZeros().toPlainString() : "" + value;
    }
}
