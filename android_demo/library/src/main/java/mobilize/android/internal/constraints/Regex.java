package mobilize.android.internal.constraints;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.BitSet;
import java.util.Deque;
import java.util.List;
import java.util.Locale;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;

/** A regular expression in Python's or JavaScript's syntax, taken apart so that it can be written in another form. */
final class Regex {
    /** In the order of the groups of {@link #STRUCTURE}. Whatever none of those matches is a set of characters. */
    enum Kind { COMMENT, FLAGS, LOOK, REFERENCE, OPEN, CLOSE, EITHER, REPEAT, START, END, BOUNDARY, SET }

    private static final Pattern STRUCTURE = Pattern.compile(String.join("|",
            "(\\(\\?#[^)]*\\))",
            "(\\(\\?[a-zA-Z]+\\))",
            "(\\(\\?<?[=!])",
            "(\\\\[1-9][0-9]?|\\\\k<\\w+>|\\(\\?P=\\w+\\))",
            "(\\((?:\\?(?:P?<\\w+>|>|[a-zA-Z]*(?:-[a-z]+)?:)|(?!\\?)))",
            "(\\))",
            "(\\|)",
            "((?:[*+?]|\\{(?:[0-9]+,?[0-9]*|,[0-9]*)\\})[?+]?)",
            "(\\^|\\\\A)",
            "(\\$|\\\\[Zz])",
            "(\\\\[bB])"));
    private static final String WORD = "[0-9A-Za-z_]";

    static final class Piece {
        Kind kind;
        String text;
        /** The letters of the flags that apply to it. */
        String flags;
        /** A set's first and last character of each span. */
        List<int[]> spans;
    }

    final List<Piece> pieces = new ArrayList<>();
    private final Pattern compiled;

    /** Throws IllegalArgumentException for a pattern that is invalid or too long. */
    Regex(String pattern) {
        try {
            if (pattern.length() > Shared.MAX_PATTERN_CHARACTERS) {
                throw new IllegalArgumentException("it has more than " + Shared.MAX_PATTERN_CHARACTERS + " characters");
            }
            split(pattern);
            StringBuilder plain = new StringBuilder();
            pieces.forEach(piece -> plain.append(inJava(piece)));
            compiled = Pattern.compile(plain.toString());
        } catch (IllegalArgumentException e) {
            throw unusable(pattern, Text.before(e.getMessage(), "\n").replaceFirst(" near index.*", ""));
        }
    }

    static IllegalArgumentException unusable(String pattern, String why) {
        return new IllegalArgumentException(
                "The regular expression " + Text.brief(pattern) + " can't be used: " + why + ".");
    }

    /** The pattern that matches only this text. */
    static String quote(String text) {
        StringBuilder pattern = new StringBuilder();
        text.codePoints().forEach(letter -> pattern.append(code(letter)));
        return pattern.toString();
    }

    /** A set in brackets, in the syntax of both Java and LLGuidance. */
    static String set(List<int[]> spans) {
        StringBuilder set = new StringBuilder("[");
        spans.forEach(span -> set.append(code(span[0])).append(span[1] > span[0] ? "-" + code(span[1]) : ""));
        return set + "]";
    }

    static List<int[]> spansOf(BitSet set) {
        List<int[]> spans = new ArrayList<>();
        for (int first = set.nextSetBit(0); first >= 0; first = set.nextSetBit(set.nextClearBit(first))) {
            spans.add(new int[] {first, set.nextClearBit(first) - 1});
        }
        return spans;
    }

    private static String code(int letter) {
        return "\\x{" + Integer.toHexString(letter).toUpperCase(Locale.ROOT) + "}";
    }

    boolean matches(String text) {
        return compiled.matcher(text).matches();
    }

    boolean isIn(String text) {
        return compiled.matcher(text).find();
    }

    private void split(String pattern) {
        Deque<String> flags = new ArrayDeque<>(); // those in force in each open group
        flags.push(pattern.contains("\\p") || pattern.contains("\\P") ? "u" : "");
        Matcher match = STRUCTURE.matcher(pattern);
        for (int place = 0; place < pattern.length(); ) {
            char next = pattern.charAt(place);
            if (flags.peek().contains("x") && (Character.isWhitespace(next) || next == '#')) {
                place += next == '#' ? Text.before(pattern.substring(place), "\n").length() : 1;
                continue;
            }
            Piece piece = new Piece();
            if (match.region(place, pattern.length()).lookingAt()) {
                int group = 1;
                while (match.group(group) == null) {
                    group++;
                }
                piece.kind = Kind.values()[group - 1];
                piece.text = match.group();
            } else if (next == '(') {
                throw new IllegalArgumentException("it has a kind of group that isn't supported, at position " + place);
            } else {
                Characters set = new Characters(pattern, place, flags.peek());
                piece.kind = Kind.SET;
                piece.spans = spansOf(set.read());
                piece.text = pattern.substring(place, set.place);
            }
            place += piece.text.length();
            follow(piece, flags);
            piece.flags = flags.peek();
            if (piece.kind != Kind.COMMENT) {
                pieces.add(piece);
            }
        }
    }

    private static void follow(Piece piece, Deque<String> flags) {
        if (piece.kind == Kind.CLOSE && flags.size() > 1) {
            flags.pop();
        } else if (piece.kind == Kind.FLAGS || piece.kind == Kind.OPEN || piece.kind == Kind.LOOK) {
            String change = piece.text.matches(".*[:)]") ? piece.text.substring(2, piece.text.length() - 1) : "";
            String added = Text.before(change, "-");
            String outer = piece.kind == Kind.FLAGS ? flags.pop() : flags.peek();
            flags.push((outer + added).replaceAll("[_" + change.substring(added.length()).replace("-", "") + "]", ""));
        }
    }

    /** The piece with each set written out, so that it allows exactly the characters that a grammar does. */
    private static String inJava(Piece piece) {
        boolean byLine = piece.flags.contains("m") && piece.text.length() == 1;
        String edge = "(?:(?<=" + WORD + ")(?!" + WORD + ")|(?<!" + WORD + ")(?=" + WORD + "))";
        return switch (piece.kind) {
            case SET -> piece.spans.isEmpty() ? "[^\\x{0}-\\x{10FFFF}]" : set(piece.spans);
            case FLAGS -> "";
            case OPEN -> piece.text.endsWith(":") ? "(?:" : piece.text.replace("(?P<", "(?<").replace('_', 'U');
            case REFERENCE -> piece.text.replaceFirst("\\(\\?P=(.*)\\)", "\\\\k<$1>").replace('_', 'U');
            case REPEAT -> piece.text.replace("{,", "{0,");
            case START -> byLine ? "(?<![^\\n])" : "\\A";
            case END -> byLine ? "(?![^\\n])" : "\\z";
            case BOUNDARY -> piece.text.equals("\\b") ? edge : "(?!" + edge + ")";
            default -> piece.text;
        };
    }
}
