package mobilize.android.internal.constraints;

import static mobilize.android.internal.base.Json.list;
import static mobilize.android.internal.base.Json.listOf;
import static mobilize.android.internal.base.Json.map;
import static mobilize.android.internal.base.Json.object;

import java.math.BigDecimal;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.stream.Collectors;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Schemas;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.constraints.Regex.Kind;
import mobilize.android.internal.constraints.Regex.Piece;
import mobilize.android.internal.constraints.Spelling.Inexpressible;

/**
 * A JSON Schema in the form that LLGuidance takes. What that can't express is left out, so the grammar allows every
 * value that the schema does, and perhaps more. core/chat/constraints/grammar.py gives the reason for each rule, and
 * tests hold the two to the same output.
 */
final class Grammar {
    /** The grammars to offer, in order, since LLGuidance refuses one that is too much work. */
    enum Detail { WHOLE, SIMPLE_LENGTHS, LOOSE }

    private final Map<String, Object> root;
    private final Spelling spelling;
    private final String stop;
    private final Detail detail;
    private final boolean loose;
    private final boolean merges;
    /** The pattern of the strings without the stop token's text, or null if there is no such token. */
    private final String noStop;
    private final Map<String, String> names = new HashMap<>();
    private final Map<String, Object> definitions = object();
    private long itemsLeft = Shared.MAX_COUNTED_ITEMS;

    Grammar(Map<String, Object> schema, Spelling spelling, String stop, Detail detail) {
        root = schema;
        this.spelling = spelling;
        this.stop = stop;
        this.detail = detail;
        loose = detail == Detail.LOOSE;
        merges = Schemas.subschemas(schema).stream().anyMatch(Grammar::merges);
        noStop = stop.isEmpty() ? null : pattern(without(stop));
    }

    String text() {
        Object top = node(root);
        if (noStop != null) {
            definitions.put("any", node(object("type", Schemas.TYPES.subList(0, Schemas.TYPES.indexOf("integer")))));
        }
        String space = spelling.pattern(new Regex(" ?").pieces, false);
        var style = object("item_separator", "," + space, "key_separator", ":" + space, "whitespace_flexible", false);
        return Json.write(object("allOf", listOf(top), "$defs", definitions, "x-guidance", style));
    }

    private Object node(Object given) {
        Map<String, Object> schema = map(given);
        if (Boolean.FALSE.equals(given) || Schemas.saysNever(schema)) {
            return false;
        } else if (noStop != null && !merges && list(Shared.SCHEMA_NOTES).containsAll(schema.keySet())) {
            return object("$ref", "#/$defs/any");
        }
        Map<String, Object> node = object("type", schema.get("type"));
        node.putAll(loose ? object() : bounds(schema));
        if (schema.get("$ref") instanceof String reference) {
            node.put("$ref", reference(reference));
        }
        List<Object> parts = nodes(schema.get("allOf"));
        if (!list(schema.get("enum")).isEmpty()) {
            parts.add(choices(list(schema.get("enum"))));
        }
        if (schema.containsKey("const")) {
            parts.add(choices(Collections.singletonList(schema.get("const"))));
        }
        if (!schema.containsKey("enum") && !schema.containsKey("const")) {
            addString(schema, parts);
        }
        for (String key : listOf("anyOf", "oneOf")) {
            if (schema.containsKey(key)) {
                parts.add(object("anyOf", nodes(schema.get(key))));
            }
        }
        node.putAll(array(schema));
        node.putAll(table(schema));
        return Json.with(node, "allOf", parts.isEmpty() ? null : parts);
    }

    private List<Object> nodes(Object schemas) {
        return list(schemas).stream().map(this::node).collect(Collectors.toCollection(ArrayList::new));
    }

    /** Copies a `$ref`'s target to the definitions, and returns its new path. Respelled keys break the old one. */
    private String reference(String reference) {
        if (names.putIfAbsent(reference, "part" + names.size()) == null) {
            definitions.put(names.get(reference), node(Schemas.targetOf(reference, root)));
        }
        return "#/$defs/" + names.get(reference);
    }

    /** Translates `enum` or `const`. A value that the vocabulary spells differently gets a grammar of its own. */
    private Object choices(List<Object> values) {
        List<Object> plain = new ArrayList<>();
        List<Object> choices = new ArrayList<>();
        for (Object value : values) {
            StringBuilder text = new StringBuilder();
            Json.mapped(value, each -> text.append(each).toString());
            if (Schemas.typeOf(value).equals("integer") && !isExact(value)) {
                choices.add(object("type", "integer"));
            } else if (spelling.text(text.toString()).contentEquals(text)) {
                plain.add(value);
            } else {
                choices.add(exactly(value));
            }
        }
        choices.addAll(0, Json.listed(plain.isEmpty() ? null : object("enum", plain)));
        return object("anyOf", choices);
    }

    private Object exactly(Object value) {
        if (value instanceof String text) {
            return object("type", "string", "pattern", pattern("^" + Regex.quote(text) + "$"));
        } else if (value instanceof List) {
            var items = list(value).stream().map(Grammar::constant).collect(Collectors.toList());
            return node(object("type", "array", "prefixItems", items, "items", false, "minItems", (long) items.size()));
        }
        Map<String, Object> fields = object();
        map(value).forEach((key, item) -> fields.put(key, constant(item)));
        List<String> keys = new ArrayList<>(fields.keySet());
        return node(object("type", "object", "properties", fields, "required", keys, "additionalProperties", false));
    }

    private static Object constant(Object value) {
        return Collections.singletonMap("const", value);
    }

    private void addString(Map<String, Object> schema, List<Object> parts) {
        int limit = Shared.MAX_COUNTED_CHARACTERS;
        long least = Json.integer(schema.get("minLength"), 0);
        long most = Json.integer(schema.get("maxLength"), limit);
        String times = "{" + Math.min(least, limit) + "," + (most < limit ? String.valueOf(most) : "") + "}";
        int[] letters = stop.codePoints().toArray();
        if (least > 0 && letters.length > 1 && detail == Detail.SIMPLE_LENGTHS) {
            String first = Regex.quote(Text.of(letters[0]));
            String both = first + Regex.quote(Text.of(letters[1]));
            parts.add(object("pattern", pattern("^(?:[^" + first + "]|" + first + "[^" + both + "])" + times + "$")));
        } else {
            if (noStop != null && isA(schema, "string")) {
                parts.add(object("pattern", noStop));
            }
            if (!times.equals("{0,}") && !loose) {
                parts.add(object("pattern", pattern("(?s)^." + times + "$")));
            }
        }
        String own = loose ? null : Schemas.patternOf(schema);
        if (own != null && pattern(own) != null) {
            parts.add(object("pattern", pattern(own)));
        } else if (own == null && !loose && list(Shared.OWN_FORMATS).contains(schema.get("format"))) {
            parts.add(object("format", schema.get("format")));
        }
    }

    /** Null if LLGuidance can't express it. Look-arounds and word boundaries only rule matches out, and are dropped. */
    private String pattern(String pattern) {
        List<Piece> kept = new ArrayList<>();
        int depth = 0; // inside a look-around
        for (Piece piece : new Regex(pattern).pieces) {
            if (depth > 0 || piece.kind == Kind.LOOK) {
                depth += piece.kind == Kind.LOOK || piece.kind == Kind.OPEN ? 1 : piece.kind == Kind.CLOSE ? -1 : 0;
            } else if (piece.kind != Kind.BOUNDARY) {
                kept.add(piece);
            }
        }
        try {
            return spelling.pattern(kept, true);
        } catch (Inexpressible e) {
            return null;
        }
    }

    private Map<String, Object> array(Map<String, Object> schema) {
        List<Object> first = nodes(Schemas.firstItems(schema));
        Object rest = Schemas.otherItems(schema);
        Object items = rest == null && !isA(schema, "array") ? null : node(rest);
        Map<String, Object> node = object("prefixItems", first.isEmpty() ? null : first, "items", items);
        for (String key : listOf("minItems", "maxItems")) {
            long count = Json.integer(schema.get(key), Long.MAX_VALUE);
            if (count <= itemsLeft) {
                node.put(key, count);
                itemsLeft -= count;
            }
        }
        return node;
    }

    private Map<String, Object> table(Map<String, Object> schema) {
        Map<String, Object> listed = Json.with(map(schema.get("properties")));
        Map<String, Object> patterned = map(schema.get("patternProperties"));
        List<Object> required = list(schema.get("required"));
        Object others = schema.getOrDefault("additionalProperties", true);
        boolean namesKeys = !listed.isEmpty() || !patterned.isEmpty();
        if (!namesKeys && required.isEmpty() && Json.isTrue(others) && !isA(schema, "object")) {
            return object();
        }
        // A model that is free to add keys makes them up, so an object that names some gets no others unless it asks.
        if (namesKeys && listed.keySet().containsAll(required) && !merges) {
            others = schema.getOrDefault("additionalProperties", false);
        }
        for (Object key : required) {
            listed.putIfAbsent((String) key, patterned.isEmpty() ? others : true);
        }
        Object ofKeys = schema.get("propertyNames");
        ofKeys = Json.at(ofKeys, "$ref") instanceof String reference ? Schemas.targetOf(reference, root) : ofKeys;
        if (!Boolean.FALSE.equals(others) && patterned.isEmpty() && Json.at(ofKeys, "enum") instanceof List<?> keys) {
            Map<String, Object> allowed = object();
            for (Object key : keys) {
                if (key instanceof String name) {
                    allowed.put(name, listed.getOrDefault(name, others));
                }
            }
            listed = allowed;
            others = false;
        }
        var spelled = required.stream().map(key -> spelling.text((String) key)).collect(Collectors.toList());
        Map<String, Object> node = object("properties", properties(listed), "required", spelled);
        if (!patterned.isEmpty()) {
            Map<String, Object> byPattern = loose ? null : byPattern(patterned);
            Object rest = node(byPattern == null ? true : others);
            return Json.with(node, "patternProperties", byPattern, "additionalProperties", rest);
        } else if (!Boolean.FALSE.equals(others) && listed.isEmpty() && !merges) {
            String keys = !loose && Json.at(ofKeys, "pattern") instanceof String own ? pattern(own) : noStop;
            if (keys != null) {
                return Json.with(node, "patternProperties", object(keys, node(others)), "additionalProperties", false);
            }
        }
        return Json.with(node, "additionalProperties", node(others));
    }

    /** Null if one of the patterns can't be expressed. */
    private Map<String, Object> byPattern(Map<String, Object> schemas) {
        Map<String, Object> nodes = object();
        for (Map.Entry<String, Object> each : schemas.entrySet()) {
            String keys = pattern(each.getKey());
            if (keys == null) {
                return null;
            }
            nodes.put(keys, node(each.getValue()));
        }
        return nodes;
    }

    /** Translates an object's properties. Each respelled letter of a key gets a decoy key, which no token can write. */
    private Map<String, Object> properties(Map<String, Object> listed) {
        Map<String, Object> properties = object();
        listed.forEach((key, schema) -> {
            String spelled = spelling.text(key);
            for (int i = 0; spelling.byteLevel && i < spelled.length(); i++) {
                if (spelled.charAt(i) >= 0x80) {
                    properties.put(spelled.substring(0, i) + Shared.DECOY, true);
                }
            }
            properties.put(spelled, node(schema));
        });
        return properties;
    }

    /** The numeric bounds to keep. A `number` that is bounded on one side only loses that bound. */
    private static Map<String, Object> bounds(Map<String, Object> schema) {
        Map<String, Object> bounds = object();
        Validator.BOUNDS.forEach(key -> bounds.put(key, schema.get(key)));
        bounds.values().removeIf(bound -> bound == null || !isExact(bound));
        String sides = bounds.keySet().toString().toLowerCase(Locale.ROOT);
        boolean enclosed = sides.contains("minimum") && sides.contains("maximum");
        return enclosed || bounds.containsKey("multipleOf") || !isA(schema, "number") ? bounds : object();
    }

    /** Whether LLGuidance, which holds numbers as doubles, keeps all of this one's digits. */
    private static boolean isExact(Object number) {
        return Json.exact(number).abs().compareTo(BigDecimal.valueOf(1L << 53)) <= 0;
    }

    /** Whether a schema combines several schemas that may each list some of one object's keys. */
    private static boolean merges(Map<String, Object> node) {
        boolean hasParts = !Collections.disjoint(node.keySet(), listOf("allOf", "anyOf", "oneOf", "$ref"));
        return list(node.get("allOf")).size() > 1 || (hasParts && node.containsKey("properties"));
    }

    private static boolean isA(Map<String, Object> schema, String type) {
        return Json.listed(schema.get("type")).contains(type);
    }

    /** A pattern for the strings that don't contain a text, or its start as far as its first character comes again. */
    private static String without(String text) {
        String start = Text.of(text.codePointAt(0));
        String first = Regex.quote(start);
        String others = "[^" + first + "]*";
        String rest = ""; // what may follow a partial match of the text, built from the last letter back
        int[] letters = Text.before(text.substring(start.length()), start).codePoints().toArray();
        for (int i = letters.length - 1; i >= 0; i--) {
            String letter = Regex.quote(Text.of(letters[i]));
            rest = "(?:[^" + first + letter + "]" + others + (rest.isEmpty() ? "" : "|" + letter + rest) + ")?";
        }
        return "^" + others + (rest.isEmpty() ? "" : "(?:" + first + rest + ")*") + "$";
    }
}
