package mobilize.android.internal.bundle;

import static java.nio.charset.StandardCharsets.UTF_8;

import android.util.JsonReader;
import android.util.JsonToken;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import java.util.zip.InflaterInputStream;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.bundle.Header.Section;

/** What a chat needs to know of a bundle's tokenizer. The tokens themselves are left unread where that is possible. */
public final class Vocabulary {
    private static final int SIZE_BYTES = 8; // before the compressed tokenizer.json
    private static final int USER_DEFINED = 4; // SentencePiece's type for a piece that is matched anywhere in a text

    /** The texts that are one token wherever they stand. Each has its `content`, and may have `special` and `id`. */
    public final List<Object> added = new ArrayList<>();
    public boolean byteLevel;
    /** The tokens to suppress in place of the bundle's own list, or null to keep that list. */
    public Set<Integer> suppressed;

    public Vocabulary(Bundle bundle) throws IOException {
        // mobilize 0.2.0 suppressed every token that ends inside a character from U+F000 to U+FFFF, such as Chinese
        // punctuation, because the runtime of its day aborted on them.
        if (!bundle.suppressed.isEmpty() && !bundle.manifest.isEmpty() && bundle.oldestRuntime.equals("0.18.0")) {
            suppressed = new TreeSet<>(bundle.suppressed);
        }
        new Proto(bundle.header.content(Section.SENTENCEPIECE, null)).forEach(1, piece -> {
            if (piece.number(3).intValue() == USER_DEFINED) {
                added.add(Json.object("content", piece.text(1)));
            }
        });
        byte[] packed = bundle.header.content(Section.TOKENIZER, null);
        if (packed.length > SIZE_BYTES) {
            var json = new InflaterInputStream(new ByteArrayInputStream(packed, SIZE_BYTES, packed.length));
            try (JsonReader reader = new JsonReader(new InputStreamReader(json, UTF_8))) {
                read(reader);
            } catch (IOException | IllegalStateException e) {
                throw Header.damaged("its tokenizer can't be read");
            }
        }
        if (suppressed != null) {
            suppressed.add(Shared.MAX_VOCABULARY); // An empty list would leave the bundle's own in force.
        }
    }

    private void read(JsonReader reader) throws IOException {
        Set<String> wanted = new TreeSet<>(Json.listOf("added_tokens", "decoder"));
        for (reader.beginObject(); reader.hasNext() && (!wanted.isEmpty() || suppressed != null); ) {
            String key = reader.nextName();
            wanted.remove(key);
            if (key.equals("added_tokens")) {
                added.addAll(Json.list(Json.read(reader, 0)));
            } else if (key.equals("decoder")) {
                String decoder = Json.write(Json.read(reader, 0));
                byteLevel = decoder.contains("\"ByteLevel\"") && !decoder.contains("\"ByteFallback\"");
            } else if (key.equals("model") && suppressed != null) {
                liftSuppression(reader);
            } else {
                reader.skipValue();
            }
        }
    }

    private void liftSuppression(JsonReader reader) throws IOException {
        for (reader.beginObject(); reader.hasNext(); ) {
            if (!reader.nextName().equals("vocab")) {
                reader.skipValue();
            } else if (reader.peek() == JsonToken.BEGIN_OBJECT) {
                for (Map.Entry<String, Object> token : Json.map(Json.read(reader, 0)).entrySet()) {
                    lift(token.getKey(), (int) Json.integer(token.getValue(), -1));
                }
            } else {
                List<Object> tokens = Json.list(Json.read(reader, 0));
                for (int id = 0; id < tokens.size(); id++) {
                    lift(Json.text(Json.list(tokens.get(id)).get(0)), id);
                }
            }
        }
        reader.endObject();
    }

    private void lift(String token, int id) {
        int last = token.length() - 1;
        boolean continues = last > 0 && Shared.BYTE_LETTERS.substring(0x80, 0xC0).indexOf(token.charAt(last)) >= 0;
        boolean begins = last >= 0 && token.charAt(continues ? last - 1 : last) == Shared.BYTE_LETTERS.charAt(0xEF);
        if (token.endsWith("<0xEF>") || (byteLevel && begins)) {
            suppressed.remove(id);
        }
    }
}
