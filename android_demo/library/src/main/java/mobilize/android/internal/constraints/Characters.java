package mobilize.android.internal.constraints;

import java.util.BitSet;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.regex.PatternSyntaxException;

/** Reads a set of characters in a regular expression. Android's own classes won't do: its \d covers every script. */
final class Characters {
    private static final int END = Character.MAX_CODE_POINT + 1;
    private static final String HEX = "[0-9a-fA-F]";
    private static final Pattern ATOM = Pattern.compile("\\[:[a-z]+:\\]|\\\\(?:[pP](?:\\{[^}]*\\}|[A-Z])|[ux]\\{" + HEX
            + "{1,6}\\}|x" + HEX + "{2}|u" + HEX + "{4}|U" + HEX + "{8}|0[0-7]{0,2}|[^\\r])|[^\\\\]");
    /** Looking one up takes a search of all Unicode. */
    private static final Map<String, BitSet> PROPERTIES = new ConcurrentHashMap<>();

    int place;
    private final String pattern;
    private final String flags;

    /** With the flag `u`, \d, \w, \s and ignoring case cover Unicode. Otherwise they cover only ASCII. */
    Characters(String pattern, int place, String flags) {
        this.pattern = pattern;
        this.place = place;
        this.flags = flags;
    }

    /** Reads one character, an escape or a list in brackets. Throws IllegalArgumentException for anything else. */
    BitSet read() {
        BitSet set;
        if (take(".")) {
            set = inverse(flags.contains("s") ? new BitSet() : spans('\n', '\n'));
        } else if (take("[")) {
            set = take("^") ? inverse(inBothCases(listed())) : inBothCases(listed());
        } else {
            set = inBothCases(atom());
        }
        set.clear(Character.MIN_SURROGATE, Character.MAX_SURROGATE + 1);
        return set;
    }

    private BitSet listed() {
        BitSet set = new BitSet();
        do {
            BitSet first = atom();
            set.or(first);
            if (first.cardinality() == 1 && !pattern.startsWith("-]", place) && take("-")) {
                BitSet last = atom();
                if (last.cardinality() > 1) { // With a class after it, the hyphen stands for itself.
                    set.set('-');
                } else if (last.length() < first.length()) {
                    throw new IllegalArgumentException("a range of characters runs backwards");
                } else {
                    set.set(first.length(), last.length());
                }
                set.or(last);
            }
        } while (!take("]"));
        return set;
    }

    private BitSet atom() {
        Matcher match = ATOM.matcher(pattern).region(place, pattern.length());
        if (!match.lookingAt() || match.group().startsWith("[:")) {
            throw new IllegalArgumentException("it has an unfinished set, or a POSIX class, at position " + place);
        }
        place = match.end();
        int letter = match.group().codePointBefore(match.group().length());
        return match.group().startsWith("\\") ? escape(match.group().substring(1)) : spans(letter, letter);
    }

    private BitSet escape(String escape) {
        int letter = escape.codePointAt(0);
        String rest = escape.substring(Character.charCount(letter)).replaceAll("[{}]", "");
        if ("dwsDWS".indexOf(letter) >= 0 || ("pP".indexOf(letter) >= 0 && !rest.isEmpty())) {
            BitSet set = rest.isEmpty() ? shorthand(Character.toLowerCase(letter)) : property(rest);
            return Character.isUpperCase(letter) ? inverse(set) : set;
        }
        int code = letter;
        if (letter == '0' || !rest.isEmpty()) {
            code = Integer.parseInt("0" + rest, letter == '0' ? 8 : 16);
        } else if ("abfnrtv".indexOf(letter) >= 0) {
            code = "\7\b\f\n\r\t\13".charAt("abfnrtv".indexOf(letter));
        } else if (letter < 0x80 && Character.isLetterOrDigit(letter)) {
            code = END;
        }
        if (code >= END) {
            throw new IllegalArgumentException("it has the unknown escape \\" + escape);
        }
        return spans(code, code);
    }

    private BitSet shorthand(int letter) {
        if (flags.contains("u")) {
            return search(letter == 'd' ? "\\p{Nd}" : letter == 's'
                    ? "[\\p{Z}\\x09-\\x0d\\x85]"
                    : "[\\p{L}\\p{Nl}\\p{M}\\p{Nd}\\p{Pc}\\u200c\\u200d]");
        }
        return letter == 'd' ? spans('0', '9') : letter == 's'
                ? spans('\t', '\r', ' ', ' ')
                : spans('0', '9', 'A', 'Z', '_', '_', 'a', 'z');
    }

    /** A general category such as Lu, a script such as Han, or a property such as Alphabetic. */
    private static BitSet property(String name) {
        try {
            return search("\\p{" + name + "}");
        } catch (PatternSyntaxException e) { // A desktop's Java needs this prefix, and Android 8 refuses it.
            return search("\\p{Is" + name + "}");
        }
    }

    private static BitSet search(String set) {
        return (BitSet) PROPERTIES.computeIfAbsent(set, unused -> {
            BitSet found = new BitSet();
            for (int block = 0; block < END; block += 0x400) { // A block of this size can't hold a pair of surrogates.
                StringBuilder all = new StringBuilder();
                spans(block, block + 0x3ff).stream().forEach(all::appendCodePoint);
                for (Matcher run = Pattern.compile(set + "+").matcher(all); run.find(); ) {
                    found.set(all.codePointAt(run.start()), all.codePointBefore(run.end()) + 1);
                }
            }
            return found;
        }).clone();
    }

    private BitSet inBothCases(BitSet set) {
        if (!flags.contains("i")) {
            return set;
        }
        BitSet both = (BitSet) set.clone();
        set.get(0, flags.contains("u") ? END : 0x80).stream().forEach(letter -> {
            both.set(Character.toLowerCase(letter));
            both.set(Character.toUpperCase(letter));
        });
        return both;
    }

    private boolean take(String expected) {
        boolean found = pattern.startsWith(expected, place);
        place += found ? expected.length() : 0;
        return found;
    }

    private static BitSet inverse(BitSet set) {
        set.flip(0, END);
        return set;
    }

    /** The characters from each first to each second number, with both ends. */
    private static BitSet spans(int... ends) {
        BitSet set = new BitSet();
        for (int i = 0; i < ends.length; i += 2) {
            set.set(ends[i], ends[i + 1] + 1);
        }
        return set;
    }
}
