package mobilize.android.internal.constraints;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.ArrayList;
import java.util.BitSet;
import java.util.List;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.constraints.Regex.Kind;
import mobilize.android.internal.constraints.Regex.Piece;

/**
 * Rewrites texts and patterns in the spelling in which LLGuidance sees a model's tokens. That is a workaround, which
 * core/chat/workarounds/spelling.py explains.
 */
final class Spelling {
    /** LLGuidance has nothing for a part of a pattern. */
    static final class Inexpressible extends RuntimeException {
        private static final long serialVersionUID = 1;

        Inexpressible(String why) {
            super(why);
        }
    }

    final boolean byteLevel;

    Spelling(boolean byteLevel) {
        this.byteLevel = byteLevel;
    }

    /** Respells the content of a JSON string. Control characters stay, for LLGuidance to escape. */
    String text(String text) {
        StringBuilder spelled = new StringBuilder();
        for (byte each : text.getBytes(UTF_8)) {
            spelled.append(letter(each & 0xff, true));
        }
        return byteLevel ? spelled.toString() : text;
    }

    /** Respells a pattern, in LLGuidance's syntax. With {@code inJson}, control characters stay. */
    String pattern(List<Piece> pieces, boolean inJson) {
        StringBuilder pattern = new StringBuilder();
        pieces.forEach(piece -> pattern.append(piece.kind == Kind.SET ? set(piece.spans, inJson) : structure(piece)));
        return pattern.toString();
    }

    private static String structure(Piece piece) {
        String text = switch (piece.kind) {
            case FLAGS -> "";
            case OPEN -> piece.text.equals("(?>") ? null : "(?:";
            case CLOSE, EITHER -> piece.text;
            case REPEAT -> piece.text.substring(1).endsWith("+")
                    ? null
                    : piece.text.replaceFirst("(?<=.)\\?$", "").replace("{,", "{0,");
            case START, END -> piece.flags.contains("m") ? null : piece.kind == Kind.START ? "^" : "$";
            default -> null;
        };
        if (text == null) {
            throw new Inexpressible(
                    "a constraint can't have look-arounds, back-references, \\b or possessive quantifiers");
        }
        return text;
    }

    private String set(List<int[]> spans, boolean inJson) {
        if (spans.isEmpty()) {
            throw new Inexpressible("one of its sets is empty");
        } else if (!byteLevel) {
            return Regex.set(spans);
        }
        BitSet ascii = new BitSet();
        List<String> choices = new ArrayList<>();
        for (int[] span : spans) {
            ascii.set(Math.min(span[0], 0x80), Math.min(span[1] + 1, 0x80));
            if (span[1] >= 0x80) {
                addSequences(Math.max(span[0], 0x80), span[1], choices);
            }
        }
        if (!ascii.isEmpty()) {
            choices.add(0, oneOf(ascii, inJson));
        }
        return choices.size() == 1 && !ascii.isEmpty() ? choices.get(0) : "(?:" + String.join("|", choices) + ")";
    }

    /** Adds a span of characters as sequences of UTF-8's bytes, cutting it until each byte can vary freely. */
    private static void addSequences(int low, int high, List<String> choices) {
        int cut = low <= 0x7FF && high > 0x7FF ? 0x7FF : low <= 0xFFFF && high > 0xFFFF ? 0xFFFF : -1;
        for (int bits : new int[] {0x3F, 0xFFF, 0x3FFFF}) {
            if (cut < 0 && (low & ~bits) != (high & ~bits)) {
                cut = (low & bits) != 0 ? low | bits : (high & bits) != bits ? (high & ~bits) - 1 : -1;
            }
        }
        if (cut >= 0) {
            addSequences(low, cut, choices);
            addSequences(cut + 1, high, choices);
            return;
        }
        byte[] first = Text.of(low).getBytes(UTF_8);
        byte[] last = Text.of(high).getBytes(UTF_8);
        StringBuilder sequence = new StringBuilder();
        for (int i = 0; i < first.length; i++) {
            BitSet bytes = new BitSet();
            bytes.set(first[i] & 0xff, (last[i] & 0xff) + 1);
            sequence.append(oneOf(bytes, false));
        }
        choices.add(sequence.toString());
    }

    private static String oneOf(BitSet bytes, boolean inJson) {
        BitSet letters = new BitSet();
        bytes.stream().forEach(each -> letters.set(letter(each, inJson)));
        List<int[]> spans = Regex.spansOf(letters);
        if (letters.length() > 0x80) {
            spans.add(new int[] {Shared.DECOY.codePointAt(0), Shared.DECOY.codePointAt(0)});
        }
        return Regex.set(spans);
    }

    private static char letter(int value, boolean inJson) {
        return inJson && (value < 0x20 || value == 0x7F) ? (char) value : Shared.BYTE_LETTERS.charAt(value);
    }
}
