package mobilize.chat;

import java.math.BigDecimal;
import java.math.MathContext;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import mobilize.android.Tool;
import org.json.JSONObject;

/** Decimal arithmetic, which small models do badly by themselves. */
final class Calculator implements Tool {
    static final String DECLARATION = """
            {"name": "calculator", "description": "Evaluates an arithmetic expression.", "parameters": {
                "type": "object",
                "properties": {
                    "expression": {"type": "string", "description": "Numbers with + - * / ^ ( ) and sqrt( )"}},
                "required": ["expression"]}}
            """;
    static final int MAX_LENGTH = 500;
    static final int MAX_DEPTH = 32;
    /** The largest power of ten, positive or negative, that a number may have. */
    static final int MAX_EXPONENT = 300;
    private static final MathContext WORKING = new MathContext(60);
    private static final BigDecimal HALF = new BigDecimal("0.5");
    private static final int SHOWN_DIGITS = 12;
    private static final int MAX_PLAIN_DIGITS = 30;
    private static final Pattern NUMBER = Pattern.compile("([0-9]+\\.?[0-9]*|\\.[0-9]+)([eE][+-]?[0-9]{1,4})?");

    @Override
    public String call(JSONObject arguments) {
        String text = arguments.optString("expression");
        if (text.length() > MAX_LENGTH) {
            throw new IllegalArgumentException("the expression is longer than " + MAX_LENGTH + " characters");
        }
        BigDecimal value = new Parser(text).all();
        if (Math.abs(exponent(value)) >= MAX_PLAIN_DIGITS) {
            return value.round(new MathContext(SHOWN_DIGITS)).stripTrailingZeros().toString();
        }
        int digits = Math.max(SHOWN_DIGITS, exponent(value) + 3); // all of the whole part, and two decimals
        return value.round(new MathContext(digits)).stripTrailingZeros().toPlainString();
    }

    private static int exponent(BigDecimal value) {
        return value.signum() == 0 ? 0 : value.precision() - value.scale() - 1;
    }

    private static BigDecimal checked(BigDecimal value) {
        if (Math.abs(exponent(value)) > MAX_EXPONENT) {
            throw outOfRange();
        }
        return value.signum() == 0 ? BigDecimal.ZERO : value;
    }

    private static IllegalArgumentException outOfRange() {
        return new IllegalArgumentException("a number is beyond 1e" + MAX_EXPONENT + " or 1e-" + MAX_EXPONENT);
    }

    /** Adds, and gives 0 for a sum that is only rounding error, as in 1/3*3 - 1. */
    private static BigDecimal add(BigDecimal a, BigDecimal b) {
        BigDecimal sum = a.add(b, WORKING);
        boolean noise = a.signum() != 0 && exponent(sum) < exponent(a) - (WORKING.getPrecision() - 5);
        return noise ? BigDecimal.ZERO : checked(sum);
    }

    /** Finds a root by Newton's steps, each doubling the digits. BigDecimal.sqrt came only with Android 13. */
    private static BigDecimal squareRoot(BigDecimal value) {
        BigDecimal root = raise(value, HALF);
        for (int step = 0; step < 3 && root.signum() != 0; step++) {
            root = root.add(divide(value, root)).multiply(HALF, WORKING);
        }
        return root;
    }

    private static BigDecimal divide(BigDecimal dividend, BigDecimal divisor) {
        if (divisor.signum() == 0) {
            throw new IllegalArgumentException("division by zero");
        }
        return dividend.divide(divisor, WORKING);
    }

    private static BigDecimal raise(BigDecimal base, BigDecimal power) {
        if (power.stripTrailingZeros().scale() <= 0 && power.abs().compareTo(BigDecimal.valueOf(100_000)) <= 0) {
            BigDecimal result = base.pow(Math.abs(power.intValue()), WORKING);
            return checked(power.signum() < 0 ? divide(BigDecimal.ONE, result) : result);
        }
        double result = Math.pow(base.doubleValue(), power.doubleValue());
        if (Double.isNaN(result)) {
            throw new IllegalArgumentException("a negative number has no real root");
        }
        if (Double.isInfinite(result) || (result == 0 && base.signum() != 0)) {
            throw outOfRange();
        }
        return checked(new BigDecimal(result, new MathContext(15)));
    }

    /** Recursive descent, with one method for each level of precedence. */
    private static final class Parser {
        private final String text;
        private int at;
        private int depth;

        Parser(String text) {
            this.text = text.replace("**", "^").replace('×', '*').replace('÷', '/').replace('−', '-');
        }

        BigDecimal all() {
            BigDecimal value = sum();
            if (at < text.length()) {
                throw expected("one of + - * / ^");
            }
            return value;
        }

        private BigDecimal sum() {
            BigDecimal value = product();
            while (true) {
                if (take("+")) {
                    value = add(value, product());
                } else if (take("-")) {
                    value = add(value, product().negate());
                } else {
                    return value;
                }
            }
        }

        private BigDecimal product() {
            BigDecimal value = signed();
            while (true) {
                if (take("*")) {
                    value = checked(value.multiply(signed(), WORKING));
                } else if (take("/")) {
                    value = checked(divide(value, signed()));
                } else {
                    return value;
                }
            }
        }

        /** Reads a value with any signs before it. Every recursion passes through here, so it limits the depth. */
        private BigDecimal signed() {
            if (depth++ > MAX_DEPTH) {
                throw new IllegalArgumentException("the expression is nested more than " + MAX_DEPTH + " deep");
            }
            BigDecimal value = take("-") ? signed().negate() : take("+") ? signed() : power();
            depth--;
            return value;
        }

        private BigDecimal power() {
            BigDecimal base = operand();
            return take("^") ? raise(base, signed()) : base;
        }

        private BigDecimal operand() {
            boolean root = take("sqrt");
            if (take("(")) {
                BigDecimal value = sum();
                if (!take(")")) {
                    throw expected(")");
                }
                return root ? squareRoot(value) : value;
            }
            Matcher number = NUMBER.matcher(text).region(at, text.length());
            if (root || !number.lookingAt()) {
                throw expected(root ? "(" : "a number");
            }
            at = number.end();
            return checked(new BigDecimal(number.group(), WORKING));
        }

        private boolean take(String token) {
            while (at < text.length() && Character.isWhitespace(text.charAt(at))) {
                at++;
            }
            boolean found = text.startsWith(token, at);
            at += found ? token.length() : 0;
            return found;
        }

        private IllegalArgumentException expected(String what) {
            String place = at < text.length() ? "before \"" + text.substring(at) + "\"" : "at the end";
            return new IllegalArgumentException("expected " + what + " " + place);
        }
    }
}
